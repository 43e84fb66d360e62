"""An outage shorter than `hold` is only a pause, and a disk that has changed is noticed."""

import shutil
import signal
import time

import pytest
from harness import TARGET, MiB, fio, pattern, scaled, wait_until
from harness.daemon import Daemon, discover, export, finish, is_done, start_write, table
from harness.lio import ROOT
from harness.metrics import Metrics
from harness.own import OwnTarget
from harness.pairings import against, serve
from harness.proxy import FLUSHES, READS, WRITES, IscsiProxy, Pdu, Proxy
from harness.tgt import Tgt

import nbd

TEST_UNIT_READY, CHECK_CONDITION, UNIT_ATTENTION = 0, 2, 6
SCSI_EVENT, LOGOUT_REQUEST = 0, 1


def async_message(status, event):
    """The bytes of a message that is numbered to follow that PDU."""
    message = Pdu(bytes([Pdu.ASYNC, 0x80]) + bytes(22) + status.header[24:36] + bytes(12))
    message.with_word(16, 0xFFFF_FFFF).with_word(24, status.word(24) + 1)
    return bytes(message.with_word(36, event << 24).with_word(40, 30))  # the seconds allowed for a logout


def readable(handle):
    try:
        return handle.pread(512, 0)
    except nbd.Error:
        return None


@against("tgt", "tgt-rxe", "lio", "lio-rxe", "own", "own-iwarp", "own-rxe", smoke=["own-iwarp"])
def test_a_restart_of_the_target_causes_no_error(peer):
    """tgt and iserd's target are killed; LIO is taken apart and set up again."""
    peer.add()
    daemon = serve(peer, path_timeout="4s")
    with fio.Load(peer.client, daemon.uri("data")) as load:
        for _ in range(scaled(1, 10)):
            peer.restart()
            load.wait_progress()
    assert daemon.lines("path is down")


@against("lio-iwarp", "lio-siw")
def test_requests_wait_for_a_target_on_siw_to_restart(peer):
    """The load rests while LIO is taken apart, which can hang in the kernel if siw has work in flight."""
    peer.add()
    metrics = Metrics(peer.client.address)
    daemon = Daemon(peer.client, export("data", peer.start().url(), path_timeout="4s"), metrics.section)

    def is_idle():
        before = metrics.value("path_operations_total", 'op="write"')
        time.sleep(0.5)
        after = metrics.value("path_operations_total", 'op="write"')
        return after == before and metrics.value("path_in_flight") == 0

    with fio.Load(peer.client, daemon.wait_up("data")) as load:
        for _ in range(scaled(1, 10)):
            losses = len(daemon.lines("path is down"))
            load.process.signal(signal.SIGSTOP)
            wait_until(is_idle, "the requests in flight to end", 120)
            peer.stop()
            load.process.signal(signal.SIGCONT)
            daemon.wait_log("path is down", losses + 1)
            peer.start()
            load.wait_progress()


@against("tgt", "own", "own-iwarp")
def test_a_pause_of_the_target_causes_no_error(host, peer):
    peer.add()
    daemon = serve(peer, path_timeout="1s")
    with fio.Load(host, daemon.uri("data")) as load:
        for _ in range(scaled(1, 10)):
            losses = len(daemon.lines("path is down"))
            peer.process.signal(signal.SIGSTOP)
            daemon.wait_log("path is down", losses + 1)
            peer.process.signal(signal.SIGCONT)
            load.wait_progress()


@pytest.mark.parametrize(("fabric", "role"), [("rxe", "both"), ("siw", "initiator"), ("siw", "target")])
def test_the_rdma_device_goes_and_returns(host, guest, fabric, role):
    """With one role on the device, the other is on the host's built-in iWARP."""
    guest.rdma(fabric)
    if role == "initiator":
        target = OwnTarget(host, "iser+tcp", guest.host_address)
    else:
        target = OwnTarget(guest, "iser")
    target.add()
    client, scheme = (host, "iser+tcp") if role == "target" else (guest, "iser")
    daemon = Daemon(client, export("data", target.start().url().replace(target.scheme, scheme, 1)))
    with fio.Load(client, daemon.wait_up("data")) as load:
        for _ in range(scaled(1, 10)):
            guest.rdma()
            guest.rdma(fabric)
            load.wait_progress()
    assert daemon.lines("path is down")


@against("tgt", "lio")
def test_a_swapped_disk_is_refused_until_the_right_one_returns(host, peer):
    original = peer.add()
    daemon = serve(peer)
    handle = daemon.connect("data")
    handle.pwrite(pattern(512), 0)
    old = discover(host, peer.portal())[0]["luns"][0]["identity"]
    peer.stop()
    write = start_write(handle, pattern(512, 1), 0)
    swapped = peer.add()
    new = discover(host, peer.start().portal())[0]["luns"][0]["identity"]
    with pytest.raises(nbd.Error, match="Input/output error"):
        finish(handle, write)
    assert old in daemon.wait_log(new)
    assert not readable(handle) and swapped.allocated() == 0

    peer.share(original, TARGET)
    peer.restart()
    assert wait_until(lambda: readable(handle), "the export to return") == pattern(512)


@against("lio")
def test_the_first_read_after_a_pause_costs_one_more_command(host, peer):
    peer.add()
    proxy = IscsiProxy(host, peer.start())
    handle = serve(peer, via=proxy).connect("data")
    handle.pwrite(pattern(512), 0)

    def commands_of_a_read():
        time.sleep(0.6)
        before = len(proxy.sent(Pdu.COMMAND))
        assert handle.pread(512, 0) == pattern(512)
        return [pdu.cdb[:3].hex() for pdu in proxy.sent(Pdu.COMMAND)[before:]]

    # The probe that comes every 10 s may fall into one of them.
    assert ["120183", "280000"] in (commands_of_a_read(), commands_of_a_read())


@pytest.mark.parametrize("first", ["read", "write"])
@against("lio")
def test_a_disk_that_is_swapped_under_an_idle_session_is_refused(peer, first):
    peer.add()
    swapped = peer.add(f"{TARGET}-b")
    handle = serve(peer).connect("data")
    handle.pwrite(pattern(512), 0)
    handle.flush()
    peer.machine.run(f"""cd {ROOT}/iscsi/{TARGET}/tpgt_1/lun/lun_1
        rm disk
        sleep 0.5
        ln -s {ROOT}/core/fileio_0/{swapped.path.name} disk""")
    with pytest.raises(nbd.Error, match="Input/output error"):
        handle.pread(512, 0) if first == "read" else handle.pwrite(pattern(512, 1), 0)
    assert swapped.allocated() == 0


def test_a_unit_attention_that_a_probe_takes_stops_io(host, tgt):
    """The target's event starts a probe, whose first command meets the attention. Its second one hangs."""

    def rewrite(pdu):
        if proxy.answers(pdu, *READS):
            return bytes(pdu) + async_message(pdu, SCSI_EVENT)
        if len(asked) == 2 or not proxy.answers(pdu, TEST_UNIT_READY):
            return pdu
        asked.append(pdu)
        return pdu.as_status(CHECK_CONDITION, (UNIT_ATTENTION, 0x29, 0)) if len(asked) == 1 else b""

    proxy, asked = IscsiProxy(host, tgt), []
    handle = serve(tgt, via=proxy).connect("data")
    proxy.rewrite = rewrite
    handle.pread(512, 0)
    wait_until(lambda: len(asked) == 2, "the attention to be taken")
    write = start_write(handle, pattern(512), 0)
    assert not any(is_done(handle, write) for _ in range(10)) and not proxy.commands(*WRITES)
    proxy.links[0].client.sendall(bytes(asked[1]))
    finish(handle, write)


def test_a_pinned_identity_is_checked_at_the_first_login(host, tgt):
    tgt.add(lun=2)
    first, second = (lun["identity"] for lun in discover(host, tgt.start().portal())[0]["luns"])
    daemon = Daemon(
        host, export("right", tgt.url(), identity=first), export("wrong", tgt.url(lun=2), identity=first)
    )
    daemon.wait_up("right")
    assert first in daemon.wait_log(f"(WARN|ERROR).*{second}")
    assert not daemon.is_up("wrong")


@pytest.mark.parametrize("hold", ["0s", "1s"])
def test_io_fails_after_hold_and_resumes_unaided(host, tgt, hold):
    proxy = Proxy(host, tgt)
    handle = serve(tgt, via=proxy, hold=hold).connect("data")
    start = time.monotonic()
    proxy.down()
    assert not readable(handle)
    assert time.monotonic() - start >= int(hold[0]) * 0.9
    assert not any(readable(handle) for _ in range(1000))  # these do not wait again
    proxy.up()
    wait_until(lambda: readable(handle), "service to resume")
    handle.pwrite(pattern(512), 0)
    assert tgt.disk.read(0, 512) == pattern(512)


def test_io_waits_within_hold(host, tgt):
    proxy = Proxy(host, tgt)
    daemon = serve(tgt, via=proxy, hold="forever")
    handle = daemon.connect("data")
    proxy.down()
    write = start_write(handle, pattern(4096), 0)
    daemon.wait_log("refused")
    assert not is_done(handle, write)
    late = daemon.connect("data")
    proxy.up()
    finish(handle, write)
    assert late.pread(4096, 0) == pattern(4096)


@pytest.mark.parametrize(("answer", "logins"), [("done", 1), ("no such task", 2), (None, 2)])
def test_a_command_timeout_escalates_from_abort_to_a_new_login(host, tgt, answer, logins):
    def rewrite(pdu):
        if pdu.opcode != Pdu.TASK_REPLY:
            return swallow(pdu)
        pdu.header[2] = answer == "no such task"
        return pdu if answer else b""

    proxy = IscsiProxy(host, tgt)
    handle = serve(tgt, via=proxy, command_timeout="2s").connect("data")
    proxy.tamper(WRITES, lambda _: b"")
    swallow, proxy.rewrite = proxy.rewrite, rewrite
    handle.pwrite(pattern(512), 0)
    (abort,) = proxy.sent(Pdu.TASK)
    assert abort.word(20) == proxy.commands(*WRITES)[0].tag
    assert proxy.logins() == logins


def test_a_request_to_log_out_is_followed(host, tgt):
    proxy = IscsiProxy(host, tgt)
    handle = serve(tgt, via=proxy).connect("data")
    proxy.tamper(WRITES, lambda pdu: bytes(pdu) + async_message(pdu, LOGOUT_REQUEST))
    handle.pwrite(pattern(512), 0)
    wait_until(lambda: proxy.logins() == 2, "a new login")
    assert len(proxy.sent(Pdu.LOGOUT)) == 1
    assert handle.pread(512, 0) == pattern(512)


def test_luns_come_and_go(host, tgt):
    daemon = Daemon(host, table("[[discover]]", portal=tgt.start().portal(), hold="1s"))
    first, added = daemon.connect(f"{TARGET}/1"), host.disk(MiB)
    unit = ("-m", "logicalunit", "-t", 1, "-l", 2)
    for _ in range(2):
        tgt.admin(*unit, "-o", "new", "-b", added)
        assert readable(first)  # tgt tells of a change only in answer to a command
        second = wait_until(lambda: daemon.try_connect(f"{TARGET}/2"), "the new LUN")
        wait_until(lambda: readable(second), "the new LUN's data")  # noqa: B023
        tgt.admin(*unit, "-o", "delete")
        assert readable(first) and not readable(second)


def test_a_lun_that_grew_is_offered_at_its_new_size(host, tgt):
    def halve(pdu):
        pdu.data = (tgt.disk.size // 1024 - 1).to_bytes(8) + pdu.data[8:]

    proxy = IscsiProxy(host, tgt)
    proxy.tamper([0x9E], halve, times=100)  # READ CAPACITY (16)
    daemon = serve(tgt, via=proxy)
    old = daemon.connect("data")
    assert old.get_size() == tgt.disk.size // 2
    proxy.tamper(READS, lambda pdu: pdu.as_status(CHECK_CONDITION, (UNIT_ATTENTION, 0x2A, 0x09)))
    assert readable(old)
    wait_until(lambda: daemon.connect("data").get_size() == tgt.disk.size, "the new size")
    daemon.connect("data").pwrite(pattern(512), tgt.disk.size - 512)
    assert readable(old) and proxy.logins() == 1


def test_a_lun_that_shrank_fails_what_lies_past_its_end(tgt):
    handle = serve(tgt).connect("data")
    tgt.disk.size //= 2
    tgt.restart()
    with pytest.raises(nbd.Error):
        handle.pwrite(pattern(512), tgt.disk.size)
    assert tgt.disk.path.stat().st_size == tgt.disk.size


def test_a_name_is_resolved_again_at_each_login(host, tgt):
    hosts = host.shared / "hosts"
    hosts.write_text(f"{tgt.address} store.test\n")
    own_hosts = ["unshare", "--mount", "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"]
    daemon = Daemon(
        host, export("data", tgt.start().url().replace(tgt.address, "store.test")), prefix=own_hosts
    )
    handle = daemon.connect("data")
    tgt.address = "127.0.0.3"
    hosts.write_text(f"{tgt.address} store.test\n")
    tgt.restart()
    assert readable(handle)


@against("tgt", "lio")
def test_two_hosts_with_one_initiator_name_are_recognised(host, peer):
    peer.add()
    first, clone = serve(peer), Daemon(host)
    assert clone.stop() == 0
    shutil.copytree(first.state_dir, clone.state_dir, dirs_exist_ok=True)
    clone.configure(export("data", peer.url()))
    clone.start()
    wait_until(lambda: first.lines("initiator name") + clone.lines("initiator name"), "a warning", 60)
    clone.kill()
    assert readable(first.connect("data"))


def test_sigterm_under_load_flushes_and_logs_out(host, tgt):
    proxy = IscsiProxy(host, tgt)
    daemon = serve(tgt, via=proxy)
    fio.Load(host, daemon.uri("data")).wait_progress()
    assert daemon.stop() == 0
    assert proxy.commands(*WRITES, *FLUSHES)[-1].cdb[0] in FLUSHES
    assert len(proxy.sent(Pdu.LOGOUT)) == 1
    assert not daemon.socket.exists()


def test_sigterm_with_a_paused_target_leaves_requests_unanswered_and_fails(host):
    tgt = Tgt(host)
    tgt.add()
    daemon = serve(tgt, hold="forever")
    handle = daemon.connect("data")
    handle.pwrite(pattern(512), 0)
    tgt.process.signal(signal.SIGSTOP)
    writes = [start_write(handle, pattern(512), number * 512) for number in range(20)]
    assert not is_done(handle, writes[0])
    start = time.monotonic()
    assert daemon.stop() == 1
    assert time.monotonic() - start < 30
    for write in writes:
        with pytest.raises(nbd.Error) as failure:
            finish(handle, write)
        assert failure.value.errno == "ENOTCONN"
    assert daemon.lines("(?i)flush")


def test_sigterm_with_nothing_unflushed_succeeds_without_the_target(tgt):
    daemon = serve(tgt)
    handle = daemon.connect("data")
    handle.pwrite(pattern(512), 0)
    handle.flush()
    tgt.stop()
    daemon.wait_log("path is down")
    assert daemon.stop() == 0
