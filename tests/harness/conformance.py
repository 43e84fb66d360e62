"""Runs libiscsi's iscsi-test-cu, which destroys the LUN's data, and counts the outcomes.

The suite calls a skipped case passed. Here a case that printed a skip is skipped.
"""

import re
import shlex


class Suite:
    """Starts `cases` on a LUN. A second URL for the same LUN enables the multipath cases."""

    def __init__(self, machine, *urls, cases="ALL"):
        command = shlex.join(["iscsi-test-cu", "--dataloss", "--verbose", "--test", cases, *urls])
        self.process = machine.spawn(f"exec {command} 2>&1", name="iscsi-test-cu")

    def outcomes(self):
        """Waits, and returns the names of the cases under "passed", "failed" and "skipped"."""
        self.process.wait(560)
        report, summary, _ = self.process.out.partition("\nRun Summary")
        assert summary, self.process.describe()
        outcomes = {"passed": [], "failed": [], "skipped": []}
        suite = None
        for kind, name, text in re.findall(
            r"\n *(Suite|Test): (\S+)(.*?)(?=\n *(?:Suite|Test): |\Z)", report, re.S
        ):
            if kind == "Suite":
                suite = name
            # The numbered list of assertions distinguishes a failed case from a line that only says FAILED.
            elif re.search(r"(^|\.\.\.)FAILED\s*\n\s+1\. ", text, re.M):
                outcomes["failed"].append(f"{suite}.{name}")
            else:
                outcomes["skipped" if "[SKIPPED]" in text else "passed"].append(f"{suite}.{name}")
        return outcomes
