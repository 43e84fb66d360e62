"""Never an old write over a new one, and never a false flush."""

import time

import pytest
from harness import TARGET, MiB, pattern, rawnbd, wait_until
from harness.daemon import Daemon, export, finish, is_done, start_write
from harness.pairings import against, serve
from harness.proxy import FLUSHES, READS, WRITES, IscsiProxy, Pdu, Proxy
from harness.rawnbd import RawClient, request
from harness.tgt import Tgt

import nbd

OLD, NEW = pattern(4096, 1), pattern(4096, 2)


def strand_write(handle, link):
    """Leaves a write of OLD inside the proxy, on a connection that only the target thinks alive."""
    link.hold()
    write = start_write(handle, OLD, 0)
    wait_until(lambda: OLD in link.held, "the write to reach the proxy")
    link.cut_client()
    return write


def overwrite_then_release(handle, write, link, disk):
    finish(handle, write)
    handle.pwrite(NEW, 0)
    link.release()
    assert link.server_done.wait(30)
    assert disk.read(0, 4096) == NEW


def restart_and_expect_a_held_write(daemon, tgt, lost, other):
    """With `lost` still away, `other` serves reads but no write."""
    daemon.configure(export("data", tgt.url(via=lost), tgt.url(via=other), quarantine="1h"))
    daemon.start()
    handle = daemon.connect("data")
    write = start_write(handle, NEW, 0)
    assert handle.pread(512, MiB) == bytes(512) and not is_done(handle, write)
    return handle, write


@against("lio", "tgt", "own", "own-iwarp")
def test_a_late_write_from_an_old_connection_is_fenced(host, peer):
    disk = peer.skip_idle_probe().add()
    proxy = Proxy(host, peer)
    handle = serve(peer, via=proxy, quarantine="1h").connect("data")
    (link,) = proxy.links
    overwrite_then_release(handle, strand_write(handle, link), link, disk)


@against("lio", "own")
def test_a_late_write_is_fenced_through_a_surviving_portal(host, peer):
    disk = peer.skip_idle_probe().add()
    lost, survivor = Proxy(host, peer.start()), Proxy(host, peer)
    daemon = Daemon(host, export("data", peer.url(via=lost), peer.url(via=survivor), quarantine="1h"))
    wait_until(daemon.is_healthy, "both paths")
    handle = daemon.connect("data")
    (link,) = lost.links
    lost.refuse()
    overwrite_then_release(handle, strand_write(handle, link), link, disk)


@against("lio", "own")
def test_a_late_write_from_before_a_crash_is_fenced(host, peer):
    disk = peer.skip_idle_probe().add()
    proxy = Proxy(host, peer)
    daemon = serve(peer, via=proxy)
    (link,) = proxy.links
    link.hold()
    start_write(daemon.connect("data"), OLD, 0)
    wait_until(lambda: OLD in link.held, "the write to reach the proxy")
    daemon.kill()
    daemon.start()
    handle = daemon.connect("data")
    overwrite_then_release(handle, start_write(handle, OLD, 0), link, disk)


def test_an_in_doubt_write_outlasts_its_failed_request_and_a_restart(host, tgt):
    lost, other = Proxy(host, tgt), Proxy(host, tgt)
    daemon = serve(tgt, via=lost, hold="0s", quarantine="1h")
    handle = daemon.connect("data")
    (link,) = lost.links
    lost.refuse()
    with pytest.raises(nbd.Error):
        finish(handle, strand_write(handle, link))
    assert daemon.stop() == 1 and daemon.lines("may still land")

    handle, write = restart_and_expect_a_held_write(daemon, tgt, lost, other)
    lost.up()
    overwrite_then_release(handle, write, link, tgt.disk)


def test_a_daemon_that_fenced_nothing_leaves_its_in_doubt_writes_to_the_next(host, tgt):
    lost, other = Proxy(host, tgt), Proxy(host, tgt)
    daemon = serve(tgt, via=lost)
    daemon.kill()
    lost.down()
    daemon.start()
    assert daemon.stop() == 1 and daemon.lines("may still land")

    handle, write = restart_and_expect_a_held_write(daemon, tgt, lost, other)
    lost.up()
    finish(handle, write)


def test_after_a_crash_a_session_that_reloads_made_is_waited_out(host, tgt):
    tgt.add(lun=2)
    daemon = Daemon(host, export("data", tgt.start().url()), more := export("more", tgt.url(lun=2)))
    daemon.wait_up("data")
    moved = export("data", tgt.url(), path_timeout="20s", quarantine="3s")
    daemon.reload(more, moved)
    daemon.wait_log("path is up", 2)
    wait_until(daemon.is_healthy, "the new session to be on record")
    daemon.reload(moved)
    daemon.kill()
    start = time.monotonic()
    daemon.start()
    daemon.connect("data").pwrite(NEW, 0)
    assert time.monotonic() - start >= 3


def test_a_renamed_export_waits_for_the_writes_under_its_old_name(host, tgt):
    proxy = IscsiProxy(host, tgt)
    daemon = serve(tgt, via=proxy)
    withheld = proxy.tamper(WRITES, lambda _: b"")
    start_write(daemon.connect("data"), OLD, 0)
    wait_until(lambda: withheld, "the write")
    daemon.reload(export("renamed", tgt.url(via=proxy)))
    time.sleep(1)
    assert not daemon.is_up("renamed")
    proxy.links[0].client.sendall(bytes(withheld[0]))
    daemon.wait_up("renamed")


def test_a_write_that_cannot_be_fenced_holds_up_only_its_blocks(host, tgt):
    other = Tgt(host)
    other.share(tgt.disk, f"{TARGET}-b")
    lost = Proxy(host, tgt.start())
    daemon = Daemon(
        host, export("data", tgt.url(via=lost), other.start().url(f"{TARGET}-b"), quarantine="6s")
    )
    wait_until(daemon.is_healthy, "both paths")
    handle, bystander = daemon.connect("data"), daemon.connect("data")
    lost.refuse()
    start = time.monotonic()
    write = strand_write(handle, lost.links[0])
    daemon.wait_log("path is down")
    bystander.pwrite(NEW, 4096)
    assert tgt.disk.read(0, 8192) == bytes(4096) + NEW
    finish(handle, write)
    assert time.monotonic() - start >= 6
    assert tgt.disk.read(0, 8192) == OLD + NEW


def test_a_write_whose_nbd_connection_died_is_not_overtaken(host, tgt):
    proxy = IscsiProxy(host, tgt)
    daemon = serve(tgt, via=proxy)
    withheld = proxy.tamper(WRITES, lambda _: b"")
    dying = RawClient(daemon).greet().open("data")
    dying.send(request(rawnbd.WRITE, 0, 4096) + OLD)
    wait_until(lambda: withheld, "the first write")
    dying.socket.close()

    handle = daemon.connect("data")
    write = start_write(handle, NEW, 0)
    handle.pread(512, MiB)
    assert len(proxy.commands(*WRITES)) == 1 and proxy.commands(*READS)
    proxy.links[0].client.sendall(bytes(withheld[0]))
    finish(handle, write)
    assert tgt.disk.read(0, 4096) == NEW


class VolatileCache(IscsiProxy):
    """Notes what is on stable storage, for one write at a time, so that `crash` can lose the rest."""

    def __init__(self, host, tgt):
        super().__init__(host, tgt, self._note)
        self.tgt = tgt
        self.stable = bytearray(tgt.disk.size)

    def _note(self, pdu):
        if pdu.opcode != Pdu.RESPONSE or pdu.header[3] != 0:
            return
        if self.answers(pdu, *FLUSHES):
            self.stable[:] = self.tgt.disk.path.read_bytes()
        elif (write := self.answers(pdu, *WRITES)) and write.cdb[1] & 0x08:
            start = 512 * int.from_bytes(write.cdb[2:6] if write.cdb[0] == WRITES[0] else write.cdb[2:10])
            extent = slice(start, start + write.word(20))
            self.stable[extent] = self.tgt.disk.path.read_bytes()[extent]

    def crash(self):
        self.tgt.stop()
        self.tgt.disk.path.write_bytes(self.stable)
        self.tgt.start()


def write_then_crash(host, tgt, durability):
    """Returns the daemon, what its client wrote, and what the disk holds after the next flush."""
    tgt.disk.size = MiB
    cache = VolatileCache(host, tgt)
    daemon = serve(tgt, via=cache, durability=durability)
    handle = daemon.connect("data")
    handle.pwrite(OLD * 3, 0)
    handle.flush()
    handle.pwrite(pattern(8192, 3), 0)
    handle.pwrite(NEW, 0)
    handle.zero(4096, 8192)
    cache.crash()
    handle.flush()
    return daemon, NEW + pattern(8192, 3)[4096:] + bytes(4096), tgt.disk.read(0, 3 * 4096)


@pytest.mark.parametrize("durability", ["fua", "replay"])
def test_acknowledged_writes_survive_a_crash_of_the_target(host, tgt, durability):
    _, written, stored = write_then_crash(host, tgt, durability)
    assert stored == written


def test_trusting_the_target_loses_them_and_says_so(host, tgt):
    daemon, _, stored = write_then_crash(host, tgt, "target")
    assert stored == OLD * 3
    daemon.wait_log(r"(?=.*\b3\b)WARN.*flush")


def test_replay_flushes_to_stay_within_its_memory(host, tgt):
    tgt.disk.size = 16 * MiB
    cache = VolatileCache(host, tgt)
    handle = serve(tgt, via=cache, durability="replay", replay_buffer="4MiB").connect("data")
    data = pattern(14 * MiB)
    handle.pwrite(data[: 9 * MiB], 0)
    for offset in range(9 * MiB, len(data), MiB):
        handle.pwrite(data[offset : offset + MiB], offset)
    assert cache.commands(*FLUSHES)
    cache.crash()
    assert handle.pread(len(data), 0) == data
