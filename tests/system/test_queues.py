"""One export on several queues: each has its own sessions, and every guarantee holds between them."""

import json
import threading
import time

import pytest
from harness import INITIATOR, MiB, fio, pattern, wait_until
from harness.daemon import Daemon, export, finish, is_done, iserd, start_write, table
from harness.lio import LioSrp
from harness.pairings import against
from harness.proxy import READS, WRITES, IscsiProxy, Pdu, Proxy
from harness.srp import PORT_ID, srp_target, srp_url

OLD, NEW, TRIAL = (pattern(4096, seed) for seed in (1, 2, 3))
ENGINE = table("[engine]", reactors=3)


def config(*paths, queues=2, **keys):
    """Only a fence resolves an in-doubt write."""
    return ENGINE + export("data", *paths, queues=queues, quarantine="1h", **keys)


def serve(machine, *paths, queues=2, **keys):
    daemon = Daemon(machine, config(*paths, queues=queues, **keys), initiator={"srp_port_id": PORT_ID})
    daemon.wait_log("path is up", queues * len(paths))
    wait_until(daemon.is_healthy, "every queue")
    return daemon


def session_id(link):
    return link.head["client"][8:14]


def open_links(proxy):
    return [link for link in proxy.links if not link.closed.is_set()]


def connect_to_each_queue(daemon, proxy, queues=2):
    """Returns one client for each queue, once each client's writes go out on a session of their own.

    A path is up and healthy before every queue has probed it, and a queue passes its requests on until then.
    """
    handles = [daemon.connect("data") for _ in range(queues)]

    def is_spread():
        links = open_links(proxy)
        for link in links:
            link.hold()
        writes = [start_write(handle, TRIAL, (8 + at) * MiB) for at, handle in enumerate(handles)]
        wait_until(lambda: sum(link.held.count(TRIAL) for link in links) == queues, "the writes to leave")
        counts = [link.held.count(TRIAL) for link in links]
        for link in links:
            link.release()
        for handle, write in zip(handles, writes, strict=True):
            finish(handle, write)
        return counts == [1] * queues

    wait_until(is_spread, "a write on each session")
    return handles


def strand(proxy, handle):
    """Keeps a write of this client on its way. Returns its connection and its cookie."""
    links = open_links(proxy)
    for link in links:
        link.hold()
    write = start_write(handle, OLD, 0)
    stranded = wait_until(lambda: next((link for link in links if OLD in link.held), None), "the write")
    for link in links:
        if link is not stranded:
            link.release()
    return stranded, write


def expect_no_late_write(link, disk):
    link.release()
    assert link.server_done.wait(30)
    assert disk.read(0, 4096) == NEW


@against("tgt", "own-iwarp", "lio-rxe", sanitized=["lio-rxe"])
def test_two_clients_write_and_verify_at_once(peer):
    disk = peer.add()
    daemon = serve(peer.client, peer.start().url())
    with fio.Load(peer.client, daemon.uri("data"), "--offset=32M", "--bs=4k"):
        fio.verify(peer.client, daemon.uri("data"), backing=disk, size=8 * MiB)
    assert not daemon.lines("path is down")


def test_the_first_queue_keeps_its_session_id_and_each_client_gets_a_queue(host, tgt):
    proxy = Proxy(host, tgt.start())
    daemon = serve(host, tgt.url(via=proxy), queues=1)
    daemon.stop()
    daemon.configure(config(tgt.url(via=proxy), queues=8))
    daemon.start()
    daemon.wait_log("gets 3 of its 8 queues")
    daemon.wait_log("path is up", 3)
    alone, *links = proxy.links
    assert len({session_id(link) for link in links}) == 3
    assert session_id(alone) in map(session_id, links)
    handles = connect_to_each_queue(daemon, proxy, 3)
    assert open_links(proxy) == links
    assert daemon.status()["exports"][0]["clients"] == len(handles) == 3


def test_a_write_waits_for_an_earlier_one_of_another_queue(host, tgt):
    proxy = Proxy(host, tgt.start())
    daemon = serve(host, tgt.url(via=proxy))
    first, second = connect_to_each_queue(daemon, proxy)
    link, _ = strand(proxy, first)
    later = start_write(second, NEW, 0)
    second.pwrite(NEW, MiB)
    assert not any(is_done(second, later) for _ in range(10))
    link.release()
    finish(second, later)
    assert tgt.disk.read(0, 4096) == NEW


@pytest.mark.parametrize("loss", ["cut", "crash", "crash, and then one queue"])
@pytest.mark.parametrize("protocol", ["iscsi", "srp"])
def test_the_lost_session_of_the_second_queue_is_fenced(host, tgt, protocol, loss):
    if protocol == "srp":
        target = srp_target(host, "srp+tcp")
        disk = target.add()
        Daemon(host, str(target))
        proxy = Proxy(host, target)
        url = srp_url(target, via=proxy)
    else:
        disk, proxy = tgt.disk, Proxy(host, tgt.start())
        url = tgt.url(via=proxy)
    daemon = serve(host, url)
    first, second = connect_to_each_queue(daemon, proxy)
    link, write = strand(proxy, second)
    if loss == "cut":
        link.cut_client()
        finish(second, write)
    else:
        daemon.kill()
        daemon.configure(config(url, queues=1 if "one queue" in loss else 2))
        daemon.start()
        first = daemon.connect("data")
    finish(first, start_write(first, NEW, 0))
    daemon.wait_log(r"\(queue 1\) is fenced")
    expect_no_late_write(link, disk)


def test_lio_ends_a_lost_srp_channel_when_the_first_logs_in_again(host, guest):
    guest.rdma("siw")
    lio = LioSrp(guest, "srp+tcp", [PORT_ID], guest.address6)
    disk = lio.add()
    proxy = Proxy(host, lio.skip_idle_probe().start())
    daemon = serve(host, lio.url(via=proxy))
    first, second = connect_to_each_queue(daemon, proxy)
    link, write = strand(proxy, second)
    link.cut_client()
    finish(second, write)
    first.pwrite(NEW, 0)
    first.flush()
    assert daemon.lines("another queue has lost writes")
    expect_no_late_write(link, disk)
    wait_until(daemon.is_healthy, "both channels")


def with_only_one_session(host, tgt):
    admitted = []

    def refuse_other_sessions(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY:
            admitted.append(pdu.header[8:14])
            if admitted[-1] != admitted[0]:
                return pdu.with_word(36, 0x0302 << 16)  # out of resources
        return None

    return tgt.start().url(via=IscsiProxy(host, tgt, refuse_other_sessions))


def test_a_target_that_takes_only_one_session_serves_every_client(host, tgt):
    daemon = Daemon(host, config(with_only_one_session(host, tgt), hold=0))
    handles = [daemon.connect("data"), daemon.connect("data")]
    for number, handle in enumerate(handles):
        handle.pwrite(pattern(MiB, number), number * MiB)
        handle.flush()
    assert [handles[1 - number].pread(MiB, number * MiB) for number in (0, 1)] == [
        pattern(MiB, 0),
        pattern(MiB, 1),
    ]
    wait_until(lambda: "cannot use it" in daemon.command("status", check=False).out, "the status")
    (path,) = daemon.status()["exports"][0]["paths"]
    assert path["state"] == "active" and "queue" in path["last_error"]


def test_a_reload_cannot_change_the_number_of_queues(host, tgt):
    daemon = serve(host, tgt.start().url())
    handle = daemon.connect("data")
    refused = daemon.reload(config(tgt.url(), queues=3), check=False)
    assert refused.status != 0 and "cannot change `queues`" in refused.log
    handle.pwrite(NEW, 0)


PERF = ["--initiator-name", INITIATOR, "--duration", "200ms", "--queues", 2, "--depth", 1, "--json"]


def test_perf_uses_a_session_for_each_queue_also_if_one_logs_in_late(host, tgt):
    sessions, reading = [], set()

    def delay_second_session(pdu):
        if pdu.opcode == Pdu.LOGIN and pdu.header[8:14] not in sessions:
            sessions.append(pdu.header[8:14])
            time.sleep(len(sessions) - 1)
        if pdu.opcode == Pdu.COMMAND and pdu.cdb[0] in READS:
            reading.add(threading.current_thread())  # each connection has its own

    proxy = IscsiProxy(host, tgt.start(), delay_second_session)
    report = json.loads(iserd(host, "perf", tgt.url(via=proxy), *PERF).out)
    assert proxy.logins() == len(reading) == report["queues"] == 2
    assert report["operations"] == len(proxy.commands(*READS)) and not proxy.commands(*WRITES)


def test_perf_fails_if_a_queue_gets_no_session(host, tgt):
    refused = iserd(host, "perf", with_only_one_session(host, tgt), *PERF, check=False)
    assert refused.status == 1 and not refused.out and "out of resources" in refused.log
