"""The Debian package and the crate. `make soak` also tries them as users get them: test_install.py."""

import re
import tomllib

import pytest
from harness import ROOT, MiB
from harness.daemon import BINARY, iserd
from harness.package import build_deb, cargo

pytestmark = pytest.mark.unsanitized


def test_the_package(host, tgt):
    """One test, since packing takes most of its time."""
    package, root = build_deb(host, BINARY.parent), host.scratch / "root"
    host.run(["dpkg-deb", "--extract", package, root])
    depends = host.run(["dpkg-deb", "--field", package, "Depends"]).out
    assert all(library in depends for library in ("libibverbs1", "librdmacm1", "libisal2", "liburing2"))
    assert "librbd" not in depends and "librados" not in depends
    version = host.run(["dpkg-deb", "--field", package, "Version"]).out
    assert f"iserd {version}" == iserd(host, "--version").out, "add an entry to packaging/debian/changelog"
    assert host.run(["dpkg-deb", "--info", package, "conffiles"]).out == "/etc/iserd/iserd.toml\n"
    # The .changes file names both the source package and the binary one.
    host.run(["lintian", "--fail-on", "error,warning", package.with_suffix(".changes")], timeout=280)
    check_maintainer_scripts(host, package)

    host.run([root / "usr/bin/iserd", "demo", "--once"])
    # Pacemaker looks for its agents there.
    assert 'name="fence_iserd"' in host.run([root / "usr/sbin/fence_iserd", "-o", "metadata"]).out
    (plugin,) = root.glob("usr/lib/*/nbdkit/plugins/nbdkit-iserd-plugin.so")
    size = host.run(["nbdkit", "-U", "-", plugin, tgt.start().url(), "--run", 'nbdinfo --size "$uri"'])
    assert int(size.out) == tgt.disk.size >= MiB
    assert "NODELETE" in host.run(["readelf", "--dynamic", plugin]).out

    check_unit(host, root)
    check_manuals(host, root)
    example = root / "etc/iserd/iserd.toml"
    assert "0 exports" in iserd(host, "check", "--config", example).out
    example.write_text(re.sub(r"^#(?=\S)", "", example.read_text(), flags=re.MULTILINE))
    assert "1 export, 0 portals to discover, 1 target" in iserd(host, "check", "--config", example).out


def check_maintainer_scripts(host, package):
    """debhelper's own code must not stop or restart the daemon: only ours checks devices and the config."""
    host.run(["dpkg-deb", "--control", package, "control"])
    scripts = "".join(path.read_text() for path in (host.scratch / "control").glob("p*"))
    added = "".join(re.findall(r"# Automatically added.*?# End automatically", scripts, re.DOTALL))
    assert "deb-systemd-helper enable" in added and "deb-systemd-invoke" not in added


def check_unit(host, root):
    # The system's own units are laid beside it, so that its order is checked against theirs.
    host.run(f"cp -rn /lib/systemd/system {root}/lib/systemd/")
    folder = root / "lib/systemd/system"

    def warnings(*units):
        verified = host.run(["systemd-analyze", "verify", "--man=no", f"--root={root}", *units], check=False)
        return verified.out + verified.log if verified.status == 0 else verified.describe()

    (folder / "rdma-hw.target").unlink(missing_ok=True)
    assert not warnings("iserd.service", "iserd-shutdown.service")

    # rdma-core orders its target before the network. The opposite order shows that the unit waits for it.
    (folder / "boot.target").write_text("[Unit]\nRequires=iserd.service rdma-hw.target network.target\n")
    (folder / "rdma-hw.target").write_text("[Unit]\nBefore=network.target\n")
    assert not warnings("boot.target")
    (folder / "rdma-hw.target").write_text("[Unit]\nAfter=iserd.service\n")
    assert "ordering cycle" in warnings("boot.target")


def check_manuals(host, root):
    def page(name):
        shown = host.run(f"MANWIDTH=120 MANPATH={root}/usr/share/man man --warnings {name}")
        assert not shown.log
        return shown.out

    def commands_of(*words):
        found = re.findall(r"^  (\w+)  ", iserd(host, *words, "--help").out, re.MULTILINE)
        return [command for command in found if command != "help"]

    commands = {command: commands_of(command) for command in commands_of()}
    assert {path.name for path in root.glob("usr/share/man/man1/iserd-*")} == {
        f"iserd-{command}{inner}.1.gz"
        for command, inners in commands.items()
        for inner in ["", *(f"-{each}" for each in inners)]
    }
    assert "doctor" in page("iserd") and "--secret-file" in page("iserd-discover")
    assert "--wait" in page("iserd-export-add") and "preempt" in page("iserd-reservation")
    assert "--no-abort" in page("iserd-reservation-preempt") and "validate-all" in page("8 fence_iserd")
    assert "replay_buffer" in page("iserd.toml") and "target-password" in page("nbdkit-iserd-plugin")

    def offered(*words):
        completed = host.run(f"""
            . {root}/usr/share/bash-completion/completions/iserd
            COMP_WORDS=(iserd {" ".join(words)} '') COMP_CWORD={len(words) + 1}
            _iserd iserd '' {words[-1] if words else "iserd"}
            echo "${{COMPREPLY[@]}}"
        """)
        return {word for word in completed.out.split() if word[0] != "-"}

    assert offered() == {*commands, "help"} and offered("lun") == {*commands["lun"], "help"}


def test_the_crate_has_what_a_build_needs_and_no_more(host):
    listed = set(cargo(host, "package --list --allow-dirty --offline -p iserd").out.split())
    sources = [path for folder in ("src", "csrc") for path in (ROOT / folder).rglob("*") if path.is_file()]
    assert {str(path.relative_to(ROOT)) for path in sources} | {"build.rs", "Cargo.lock", "LICENSE"} <= listed
    assert not any(path.startswith(("tests/", "plugin/", "packaging/")) for path in listed)


def test_only_one_crate_has_a_program():
    """`cargo install --git` looks at every manifest in the repository, and needs a name if two have."""
    folders = [ROOT / "plugin", ROOT / "tests", ROOT / "benches"]
    for manifest in (path for folder in folders for path in folder.rglob("Cargo.toml")):
        assert "bin" not in tomllib.loads(manifest.read_text()), manifest
        assert not (manifest.parent / "src/main.rs").exists()


@pytest.mark.parametrize("page", ["install", "migrating", "ceph"])
def test_the_configs_in_the_manual_are_valid(host, page):
    secret, config = host.scratch / "secret", host.scratch / "config"
    secret.touch(0o600)
    secret.write_text("a-secret-of-some-length")
    for block in re.findall(r"```toml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL):
        config.write_text(re.sub(r"/etc/iserd/\w+\.secret", str(secret), block))
        assert not iserd(host, "check", "--config", config).log
