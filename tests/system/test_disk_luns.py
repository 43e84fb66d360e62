"""A LUN's identity and store, across restarts and reloads."""

import fcntl
import os

from harness import MiB, pattern, scsi, wait_until
from harness.bench import Bench
from harness.daemon import ONE_WAY, Daemon
from harness.raw import GOOD, TEST_UNIT_READY, Raw
from harness.served import Served

DATA = pattern(4096)


def test_a_file_keeps_its_identity_under_any_name_and_memory_never_does(bench):
    bench.target.add(2, MiB)
    bench.luns[3] = {"size": MiB}
    peer = bench.restart()
    first, second, memory = (scsi.naa(peer, lun) for lun in (1, 2, 3))
    assert len({first, second, memory}) == 3

    bench.luns[1], bench.luns[2] = bench.luns[2], bench.luns[1] | {"size": 2 * MiB}
    peer = bench.restart(luns=(2,))
    assert (scsi.naa(peer, 1), scsi.naa(peer, 2)) == (second, first)
    assert scsi.capacity(peer, 2) == 2 * MiB
    assert scsi.naa(peer, 3) not in (first, second, memory)


def test_a_serial_number_carries_the_identity_to_another_host(host):
    identities = set()
    for _ in range(2):
        bench = Bench(host)
        bench.luns[1]["serial"] = "moved-disk"
        peer = bench.restart()
        identities.add((scsi.serial(peer), scsi.naa(peer).hex()))
    # Hosts name their disks by it, so the value may never change.
    assert identities == {("moved-disk", "39e5c104c2a7b451")}


def test_a_blank_store_never_passes_for_the_old_disk(bench):
    peer = bench.restart()
    original = scsi.naa(peer)
    assert peer.write(0, DATA).status == GOOD

    away = bench.path.rename(f"{bench.path}.away")
    peer = bench.restart(luns=())
    bench.daemon.wait_log("LUN 1 is down.* was served before and is now missing")
    assert peer.luns() == [] and not bench.path.exists()

    bench.path.touch()
    wait_until(lambda: scsi.is_ready(peer), "the new file to be served")
    assert scsi.naa(peer) != original and scsi.capacity(peer) == MiB

    away.replace(bench.path)
    peer = bench.restart()
    assert scsi.naa(peer) == original and peer.read(0, len(DATA)) == DATA

    bench.daemon.kill()
    os.truncate(bench.path, 0)
    bench.daemon.start()
    assert scsi.naa(bench.login()) != original


def test_a_bad_store_takes_down_only_its_lun_and_is_tried_again(bench, host):
    late, flocked, record_locked = host.scratch / "late", host.disk(MiB), host.disk(MiB)
    os.mkfifo(fifo := host.scratch / "fifo")
    (alias := host.scratch / "alias").symlink_to(twice := host.disk(MiB))
    paths = [late, flocked, record_locked, fifo, host.disk(100), twice, alias]
    bench.luns |= {lun: {"path": path} for lun, path in enumerate(paths, 2)}
    with flocked.open("r+b") as one, record_locked.open("rb") as other:
        fcntl.flock(one, fcntl.LOCK_EX)
        # As QEMU holds an image.
        fcntl.lockf(other, fcntl.LOCK_SH, 1, 100)
        peer = bench.restart()
        causes = {2: "does not exist", 3: "locked", 4: "locked", 5: "neither a file", 6: "no whole block"}
        for lun, cause in {**causes, "[78]": "locked"}.items():
            bench.daemon.wait_log(f"LUN {lun} is down.*{cause}")
        assert peer.luns() in ([1, 7], [1, 8])
        assert peer.run(TEST_UNIT_READY, lun=2).sense == scsi.NO_SUCH_LUN
    host.disk(MiB).rename(late)
    wait_until(lambda: peer.luns()[:4] == [1, 2, 3, 4], "the stores to be served")
    assert len(bench.daemon.lines("LUN 5 is down")) == 1

    assert host.run(["flock", "--nonblock", "--shared", late, "true"], check=False).status == 1
    assert "lock" in host.run(["qemu-io", "-f", "raw", "-c", "flush", late], check=False).log


def test_a_reload_grows_and_protects_a_lun_in_place(bench):
    bench.luns[2] = {"size": MiB}
    peer = bench.restart(luns=(1, 2))
    identities = [scsi.naa(peer, lun) for lun in (1, 2)]
    assert peer.write(0, DATA, lun=2).status == GOOD

    # The file by someone else's hand, and the memory by the config.
    os.truncate(bench.path, 3 * MiB)
    bench.luns[2] |= {"size": 2 * MiB}
    bench.reload()
    bench.daemon.wait_log("has grown", 2)
    for lun, size in ((1, 3 * MiB), (2, 2 * MiB)):
        assert peer.run(TEST_UNIT_READY, lun=lun).sense == scsi.CAPACITY_CHANGED
        assert scsi.capacity(peer, lun) == size
        assert peer.write(size // 512 - 8, DATA, lun).status == GOOD

    bench.luns[2] |= {"size": MiB, "read_only": True}
    bench.reload()
    wait_until(lambda: peer.write(8, DATA, lun=2).sense == scsi.WRITE_PROTECTED, "write protection")
    assert scsi.capacity(peer, 2) == 2 * MiB and peer.read(0, len(DATA), lun=2) == DATA
    assert [scsi.naa(peer, lun) for lun in (1, 2)] == identities


def test_a_file_truncated_under_the_daemon_fails_reads_until_a_new_disk_replaces_it(bench):
    peer = bench.restart()
    identity = scsi.naa(peer)
    assert peer.write(8, DATA).status == GOOD and scsi.flush(peer).status == GOOD
    os.truncate(bench.path, 0)
    assert peer.complete(peer.read_command(8, len(DATA))).sense == scsi.READ_ERROR
    (empty := bench.path.with_name("empty")).touch()
    empty.replace(bench.path)
    bench.reload()
    bench.daemon.wait_log("LUN 1 serves", 2)
    assert scsi.naa(peer) != identity


def test_a_copy_reaches_another_target_only_behind_the_same_checks(host):
    near = Served(host)
    far = Served(host, name="iqn.2026-01.test.lab:far", port=near.port)
    guarded = Served(host, name="iqn.2026-01.test.lab:guarded", port=near.port, chap=ONE_WAY)
    targets = (near, far, guarded)
    disks = [target.add(1, 4 * MiB) for target in targets]
    Daemon(host, *map(str, targets))
    peers = [Raw(host, near, isid=n).login(t.name, t.keys.get("chap")) for n, t in enumerate(targets)]
    ours, theirs, secret = map(scsi.naa, peers)
    data = pattern(3 * MiB)
    assert peers[0].write(0, data).status == GOOD

    assert scsi.copy(peers[0], ours, theirs, len(data) // 512).status == GOOD
    assert disks[1].read(0, len(data)) == data
    assert scsi.copy(peers[0], secret, ours, 8).sense == scsi.COPY_UNREACHABLE
