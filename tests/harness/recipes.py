"""The code blocks of the manual, so that a test runs what the manual says."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def blocks(heading, replace=None, page="recipes.md"):
    """The fenced blocks under `heading`, in order. `replace` maps examples to the values of the test."""
    section = (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    found = re.findall(r"^ *```\w*\n(.*?)^ *```$", section, re.MULTILINE | re.DOTALL)
    if not replace:
        return found
    for example in replace:
        assert any(example in block for block in found), f"the recipe no longer has {example}"
    # In one pass, so that no value is taken for an example.
    examples = re.compile("|".join(map(re.escape, sorted(replace, key=len, reverse=True))))
    return [examples.sub(lambda match: str(replace[match[0]]), block) for block in found]


def run(daemon, script, **options):
    """Runs a block on the daemon's machine, where `iserd` then talks to that daemon."""
    command = f'iserd() {{ {daemon.binary} "$@" --config {daemon.config}; }}\n'
    return daemon.machine.run(command + script, **options)
