"""Both roles on a state folder whose disk has no blocks, or no inodes, left."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
from harness import MiB, pattern, scsi, wait_until
from harness.bench import OTHER
from harness.daemon import SHORT_QUARANTINE, Daemon, export
from harness.proxy import Proxy
from harness.raw import GOOD

DATA = pattern(4096)


class SmallDisk:
    """A tmpfs in a mount namespace of its own, and the bench's daemon with its state and control there."""

    def __init__(self, host, bench):
        point = host.scratch / "small"
        point.mkdir()
        mount = f"mount -t tmpfs -o size=256k,nr_inodes=32 none {point} && echo mounted >&2 && exec sleep 600"
        holder = host.spawn(["unshare", "--mount", "sh", "-c", mount])
        holder.wait_log("mounted")
        self.path = Path(f"/proc/{holder.pid}/root{point}")
        self.state_dir = self.path / "state"
        self.state_dir.mkdir()
        self._bench = bench

    def start(self, *sections):
        top = {"state_dir": self.state_dir, "control": self.state_dir / "control"}
        self._bench.daemon = Daemon(self._bench.host, str(self._bench.target), *sections, top=top)
        return self._bench.daemon

    def fill(self, what="blocks"):
        with contextlib.suppress(OSError):
            while True:
                (self.path / self._bench.host.unique("filler")).write_bytes(
                    bytes(MiB if what == "blocks" else 0)
                )

    def empty(self):
        for filler in self.path.glob("filler*"):
            filler.unlink()


@pytest.fixture
def small(host, bench):
    return SmallDisk(host, bench)


def test_known_stores_are_served_and_a_new_one_waits_for_room(bench, small):
    grown = bench.target.add(2, MiB).path
    small.start()
    identity = scsi.naa(bench.login())
    small.fill()
    bench.daemon.command("reload")

    os.truncate(grown, 2 * MiB)
    bench.target.add(3, MiB)
    peer = bench.restart(luns=(1, 2))
    assert peer.luns() == [1, 2] and scsi.naa(peer) == identity and scsi.capacity(peer, 2) == MiB
    assert peer.write(0, DATA).status == GOOD and bench.lun()["state"] == "up"
    for index in (1, 2):
        assert "No space left on device" in bench.lun(index)["last_error"]

    small.empty()
    bench.daemon.command("reload")
    assert scsi.is_ready(peer, 2) and scsi.capacity(peer, 2) == 2 * MiB and peer.luns() == [1, 2, 3]


def test_a_node_can_be_fenced_and_a_refused_change_changes_nothing(bench, small):
    small.start()
    small.fill()
    scsi.reserve(bench.login(), 0xA1)
    holder = bench.restart()
    assert bench.login(OTHER).write(0, DATA).status == scsi.CONFLICT

    (small.state_dir / "spare").unlink()
    small.fill()
    assert scsi.reserve_out(holder, scsi.REGISTER, 0xA1, 0).status != GOOD
    assert "No space left on device" in bench.lun()["last_error"]
    assert scsi.registered_keys(holder) == scsi.registered_keys(bench.restart()) == [0xA1]


def test_a_store_that_shrank_is_still_put_on_record(bench, small):
    small.start()
    assert bench.login().write(0, DATA).status == GOOD
    small.fill()
    for size in (0, MiB):
        os.truncate(bench.path, size)
    bench.daemon.stop()
    bench.daemon.start()
    assert bench.login(luns=()).luns() == [] and "has shrunk" in bench.lun()["last_error"]


@pytest.mark.parametrize("what", ["blocks", "inodes"])
def test_the_first_start_needs_no_room(bench, small, what):
    bench.luns[1] = {"size": MiB}
    small.fill(what)
    small.start()
    assert bench.login().write(0, DATA).status == GOOD
    second = bench.daemon.command("run", check=False)
    assert second.status == 1 and "in use by another iserd" in second.log

    small.empty()
    wait_until(lambda: bench.daemon.command("status", check=False).status == 0, "the control socket")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_exports_need_no_room_after_a_run_that_had_one(tgt, small, stop):
    tgt.add(lun=2)
    daemon = small.start(export("data", tgt.start().url()))
    daemon.wait_up("data")
    daemon.stop(stop)
    small.fill()
    daemon.start()
    daemon.connect("data").pwrite(DATA, 0)
    daemon.reload(export("data", tgt.url()), export("added", tgt.url(lun=2)))
    daemon.connect("added").pwrite(DATA, 0)
    assert (small.state_dir / "run/initiator.json").exists()


@pytest.mark.parametrize("gets_room", [True, False])
def test_a_path_that_found_no_room_on_record_is_waited_for_after_a_crash(host, tgt, small, gets_room):
    urls = (tgt.url(via=Proxy(host, tgt)) for _ in range(2))
    first, second = (export("data", url, quarantine=SHORT_QUARANTINE) for url in urls)
    tgt.start()
    daemon = small.start(first)
    daemon.wait_up("data")
    small.fill()
    daemon.reload(second)
    daemon.wait_log("every export would wait")
    incomplete = small.state_dir / "run/incomplete-paths.json"
    wait_until(incomplete.exists, "the list to be marked as incomplete")
    if gets_room:
        small.empty()
        wait_until(lambda: not incomplete.exists(), "the record")
    daemon.kill()
    daemon.configure(first)
    daemon.start()
    daemon.connect("data").pwrite(DATA, 0)
    daemon.wait_log("quarantine is over")


def test_a_first_writable_export_waits_for_room_to_record_a_crash(tgt, small):
    tgt.add(lun=2)
    daemon = small.start()
    small.fill()
    daemon.reload(export("data", tgt.start().url()), export("reader", tgt.url(lun=2), read_only=True))
    assert daemon.connect("reader").pread(512, 0) == bytes(512)
    daemon.wait_log("cannot use")
    (path,) = daemon.status()["exports"][0]["paths"]
    assert path["state"] == "down" and "No space left on device" in path["last_error"]
    small.empty()
    daemon.connect("data").pwrite(DATA, 0)
