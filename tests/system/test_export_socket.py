"""An export's own socket: who can use it, what it shows, and how it outlasts reloads and restarts."""

import contextlib
import os
import pwd
import re
import signal
import socket
import stat
import subprocess
import threading
from types import SimpleNamespace

import pytest
from harness import MiB, pattern, scaled, wait_until
from harness.daemon import Daemon, export
from harness.rawnbd import GO, RawClient, option
from harness.served import Served

import nbd

NOBODY = pwd.getpwnam("nobody")
MAX_CLIENTS = 32

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another user")


class Site:
    """A target with LUNs 1 and 2, and a folder for sockets."""

    def __init__(self, host):
        self.host = host
        self.target = Served(host)
        self.disks = {lun: self.target.add(lun, lun * MiB) for lun in (1, 2)}
        self.server = Daemon(host, str(self.target))
        host.scratch.chmod(0o755)
        self.folder = host.scratch / "run" / "vms"

    def export(self, lun, file=None, **keys):
        """The export vmLUN, with the socket `file`."""
        path = self.folder / (file or f"vm{lun}.sock")
        return export(f"vm{lun}", self.target.url(lun=lun), socket={"path": path, **keys} if keys else path)

    def connect(self, file, name=""):
        handle = nbd.NBD()
        handle.set_export_name(name)
        handle.connect_unix(str(self.folder / file))
        return handle

    def raw(self, file):
        return RawClient(SimpleNamespace(machine=self.host, socket=self.folder / file))

    def access(self, file):
        found = (self.folder / file).lstat()
        assert stat.S_ISSOCK(found.st_mode)
        return found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)

    def files(self):
        return sorted(each.name for each in self.folder.iterdir())


@pytest.fixture
def site(host):
    return Site(host)


def sockets(daemon):
    return {each["name"]: each["socket"] for each in daemon.status()["exports"]}


def test_it_shows_nothing_of_other_exports(host, site):
    daemon = Daemon(host, site.export(1), site.export(2))
    daemon.wait_up("vm2")
    assert [site.connect("vm1.sock", name).get_size() for name in ("", "vm1")] == [MiB, MiB]
    assert site.connect("vm2.sock").get_size() == 2 * MiB

    handle = nbd.NBD()
    handle.set_opt_mode(True)
    handle.connect_unix(str(site.folder / "vm1.sock"))
    names = []
    handle.opt_list(lambda name, _: names.append(name))
    assert names == ["vm1"]
    handle.set_export_name("vm2")
    for ask in (handle.opt_info, handle.opt_go):
        with pytest.raises(nbd.Error):
            ask()

    def answer(name):
        client = site.raw("vm1.sock").greet()
        client.send(option(GO, len(name).to_bytes(4) + name + bytes(2)))
        kind, text = client.option_reply()
        return kind, text.replace(name, b"NAME")

    assert answer(b"vm2") == answer(b"vm3")
    with pytest.raises(ConnectionResetError):
        site.raw("vm1.sock").greet().open("vm2")


def test_it_is_never_seen_without_its_owner_and_mode(host, site):
    """Whatever the umask, and although each start finds what a stop or a crash has left."""
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.0001):
            with contextlib.suppress(FileNotFoundError):
                seen.add(site.access("vm1.sock"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    host.cleanup.callback(done.set)
    sections = site.export(1, owner="nobody", group=12345, mode="0660"), site.export(2)
    daemon = Daemon(host, *sections, prefix=["sh", "-c", 'umask 077; exec "$@"', "-"])
    for number in [signal.SIGTERM, signal.SIGKILL] * scaled(1, 20):
        daemon.stop(number)
        assert site.files() == ([] if number == signal.SIGTERM else ["vm1.sock", "vm2.sock"])
        daemon.start()
        assert site.connect("vm1.sock").get_size() == MiB
    done.set()
    watcher.join()
    assert seen == {(NOBODY.pw_uid, 12345, 0o660)} and site.access("vm2.sock") == (0, 0, 0o600)

    def size(path, user, group):
        command = ["nbdinfo", "--size", f"nbd+unix:///?socket={path}"]
        ran = subprocess.run(
            command, user=user, group=group, extra_groups=[], capture_output=True, check=False
        )
        return int(ran.stdout) if ran.returncode == 0 else ran.stderr.decode().split(": ")[-1].strip()

    own, refused = site.folder / "vm1.sock", "Permission denied"
    assert [size(own, *who) for who in [("nobody", 7), (7, 12345), (7, 7)]] == [MiB, MiB, refused]
    for other in (site.folder / "vm2.sock", daemon.socket, daemon.control):
        assert size(other, "nobody", 12345) == refused


def test_a_reload_changes_it_wholly_or_not_at_all(host, site):
    daemon = Daemon(host, site.export(1), site.export(2))
    client = site.connect("vm1.sock")
    untouched = (site.folder / "vm2.sock").stat().st_ino
    daemon.reload(site.export(1, group=7), site.export(2))
    assert site.access("vm1.sock") == (0, 7, 0o660)
    daemon.reload(site.export(1, "new.sock", owner=8), site.export(2))
    assert site.files() == ["new.sock", "vm2.sock"] and site.access("new.sock") == (8, 0, 0o600)
    assert (site.folder / "vm2.sock").stat().st_ino == untouched

    daemon.reload(site.export(1, "vm2.sock"), site.export(2, "new.sock"))
    assert [site.connect(file).get_size() for file in ("vm2.sock", "new.sock")] == [MiB, 2 * MiB]

    (site.folder / "file").write_text("kept")
    (site.folder / "link").symlink_to("file")
    (site.folder / "alias").symlink_to(".")
    before = site.files()
    for bad, cause in [
        (site.export(2, owner="no-such-user"), 'this host has no user "no-such-user"'),
        (site.export(2, group="no-such-group"), 'this host has no group "no-such-group"'),
        (site.export(2, "file", owner="nobody"), "a file is in the way"),
        (site.export(2, "link", owner="nobody"), "a symbolic link is in the way"),
        (site.export(2, "file/vm2.sock"), "choose a folder that iserd can write to"),
        (site.export(2, "vm1.sock"), "is already used in line"),
        (site.export(2, "alias/vm1.sock"), "another process listens|another socket is being made"),
        (site.export(2, daemon.control), "names the control socket"),
    ]:
        refused = daemon.reload(site.export(1), bad, check=False)
        assert refused.status == 1 and re.search(cause, refused.log), refused.log
        wait_until(lambda: site.files() == before, "the refused reload's sockets to go")
    assert (site.folder / "file").read_text() == "kept" and (site.folder / "file").stat().st_uid == 0
    assert site.connect("vm2.sock").get_size() == MiB

    daemon.reload(export("vm1", site.target.url()))
    assert site.files() == ["alias", "file", "link"] and sockets(daemon) == {"vm1": None}
    client.pwrite(pattern(512), 0)
    assert daemon.read("vm1") == pattern(512)


def test_one_that_cannot_be_made_shows_in_status_and_comes_up_later(host, site):
    site.folder.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(site.folder / "vm1.sock"))
        other.listen()
        daemon = Daemon(host, site.export(1), site.export(2))
        assert site.connect("vm2.sock").get_size() == 2 * MiB
        daemon.wait_up("vm1")
        found = sockets(daemon)
        assert found["vm2"] == {
            "path": str(site.folder / "vm2.sock"),
            "state": "up",
            "healthy": True,
            "problems": [],
            "last_error": None,
        }
        assert found["vm1"]["state"] == "down" and "another process listens" in found["vm1"]["last_error"]
        shown = daemon.command("status", check=False)
        assert shown.status == 3 and "socket of export vm1: down" in shown.out
        assert "export vm1 cannot listen" in daemon.command("reload").log
    (site.folder / "vm2.sock").unlink()
    daemon.wait_log("export vm2 now listens")
    wait_until(daemon.is_healthy, "both sockets")
    assert [site.connect(file).get_size() for file in site.files()] == [MiB, 2 * MiB]


def test_of_two_spellings_of_one_path_only_one_listens_and_with_its_own_owner(host, site):
    site.folder.mkdir(parents=True)
    (site.folder / "alias").symlink_to(".")
    daemon = Daemon(host, site.export(1, "one.sock", owner=1), site.export(2, "alias/one.sock", owner=2))
    for _ in range(scaled(3, 100)):
        assert sorted(each["state"] for each in sockets(daemon).values()) == ["down", "up"]
        assert site.connect("one.sock").get_size() == site.access("one.sock")[0] * MiB
        daemon.stop()
        daemon.start()


@pytest.mark.parametrize("descriptors", [128, 1024])
def test_its_clients_leave_room_for_those_of_other_sockets(host, site, descriptors):
    prefix = ["prlimit", f"--nofile={descriptors}"]
    daemon = Daemon(host, site.export(1), site.export(2), nbd_keys={"max_clients": 2}, prefix=prefix)
    daemon.wait_up("vm2")
    served = []
    with pytest.raises(nbd.Error):
        for _ in range(MAX_CLIENTS + 1):
            served.append(site.connect("vm1.sock"))
    assert len(served) == MAX_CLIENTS or descriptors < 1024
    before, _ = daemon.footprint()
    for _ in range(200):
        site.raw("vm1.sock")

    shared = [daemon.connect("vm2") for _ in range(2)]
    assert daemon.try_connect("vm2") is None
    assert site.connect("vm2.sock").pread(512, 0) == shared[0].pread(512, 0)
    assert daemon.footprint()[0] < before + 16


def test_many_exports_each_have_theirs(host):
    count, target = scaled(40, 1000), Served(host)
    for lun in range(count):
        target.luns[lun] = {"size": MiB + lun * 512}
    Daemon(host, str(target))
    paths = [host.scratch / "run" / f"{lun}.sock" for lun in range(count)]
    sections = [
        export(f"vm{lun}", target.url(lun=lun), socket={"path": path, "owner": "nobody"})
        for lun, path in enumerate(paths)
    ]
    daemon = Daemon(host, *sections[:-1])
    daemon.reload(*sections)
    daemon.kill()
    daemon.start()
    wait_until(daemon.is_healthy, "every export and socket", 120)
    for lun, path in enumerate(paths):
        handle = nbd.NBD()
        handle.connect_unix(str(path))
        assert handle.get_size() == MiB + lun * 512
        handle.shutdown()
    assert daemon.stop() == 0 and not list(paths[0].parent.iterdir())
