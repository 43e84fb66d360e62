"""`iserd reservation` on an export. test_cluster.py fences through the agent, also on LIO."""

import errno
import shutil
import signal
import threading

import pytest
from harness import KiB, fio, pattern, scaled, wait_until
from harness.cluster import Node
from harness.daemon import Daemon, export, finish, start_write
from harness.own import OwnTarget
from harness.pairings import against
from harness.proxy import IscsiProxy, Pdu
from harness.scripted import INVALID_OPCODE, ScriptedLun
from harness.served import Served

import nbd

OLD, LATE = pattern(4 * KiB, 1), pattern(4 * KiB, 2)
RESERVE_IN, RESERVE_OUT, REGISTER_AND_IGNORE = 0x5E, 0x5F, 6


@pytest.fixture
def target(host):
    peer = OwnTarget(host)
    peer.disk = peer.add()
    return peer.start()


def pair(host, target, **keys):
    """Both are registered, and the first has reserved the LUN."""
    nodes = Node(host, target, 1), Node(host, target, 2, **keys)
    for node in nodes:
        node.reservation("register", node.key)
    nodes[0].reservation("reserve")
    return nodes


@against("own", "tgt", *scaled([], ["lio"]))
def test_each_command(host, peer):
    peer.add()
    first, second = Node(host, peer.start(), 1), Node(host, peer, 2)
    assert "has no key" in first.refusal("reserve")
    for _ in range(2):
        assert first.reservation("register", "1")["keys"] == [{"key": "0x1", "registrations": 2}]
        held = first.reservation("reserve")["reservation"]
        assert held == {"key": "0x1", "type": "write-exclusive-registrants-only"}
    assert "unregister" in first.refusal("register", "3")
    assert "release it first" in first.refusal("reserve", "--type", "1")
    first.write(OLD)
    second.expect_refused_writes()

    second.reservation("register", "0x2")
    second.write(OLD)
    assert "held by 0x1" in second.refusal("reserve") and "held by 0x1" in second.refusal("release")
    shown = second.command("reservation", "show", "data").out
    assert "registered as 0x2" in shown and "0x1, 2 registrations" in shown
    assert second.export_status()["registration"]["key"] == "0x2"
    for _ in range(2):
        assert first.reservation("release")["reservation"] is None
        assert second.reservation("unregister")["keys"] == [{"key": "0x1", "registrations": 2}]

    second.reservation("register", "2")
    assert "no reservation" in first.reservation("preempt", "2", "--no-abort")["warnings"][0]
    assert "preempted" in second.reservation("show")["registration"]["fenced"]["reason"]
    second.expect_refused_writes()
    second.reservation("register", "2")
    for _ in range(2):
        cleared = second.reservation("clear")
        assert (cleared["keys"], cleared["registration"]) == ([], None)
    assert "has gone with all others" in first.reservation("show")["registration"]["fenced"]["reason"]
    first.reservation("unregister")
    first.write(OLD)


def test_a_path_is_registered_before_it_carries_io(host, target):
    """One path is added by a reload, and the other's second queue by a restart."""
    _, node = pair(host, target, paths=1, proxy=IscsiProxy)
    with fio.Load(host, node.uri("data"), depth=4) as load:
        node.reload(node.section())
        node.proxies[0].down()
        load.wait_progress()
    node.kill()
    node.proxies[0].up()
    node.keys["queues"] = 2
    node.configure(node.section())
    node.start()
    node.wait_paths()
    node.write(OLD)
    wait_until(lambda: node.registrations()["0x2"] == 4, "every session to be registered")
    answers = [pdu for proxy in node.proxies for pdu in proxy.sent(Pdu.RESPONSE)]
    # Each of the three new sessions has asked twice whether it is registered, and no write was refused.
    assert sum(pdu.header[3] == 0x18 for pdu in answers) == 6


@pytest.mark.parametrize("crashes", [False, True])
def test_a_preemption_between_read_keys_and_register_is_not_undone(host, target, crashes):
    survivor, victim = pair(host, target, paths=1, proxy=IscsiProxy)
    victim.write(OLD)
    is_sent, may_go, is_answered, may_return = (threading.Event() for _ in range(4))

    def delay(pdu):
        if pdu.opcode == Pdu.COMMAND and tuple(pdu.cdb[:2]) == (RESERVE_OUT, REGISTER_AND_IGNORE):
            is_sent.set()
            may_go.wait(60)
        elif pdu.opcode == Pdu.RESPONSE and may_go.is_set():
            is_answered.set()
            may_return.wait(60)

    victim.proxies[1].rewrite = delay
    victim.reload(victim.section())
    assert is_sent.wait(30)
    survivor.reservation("preempt", "2")
    may_go.set()
    assert is_answered.wait(30) and survivor.registrations()["0x2"] == 1
    if crashes:
        victim.kill()
    may_return.set()
    if crashes:
        victim.start()
    assert "preempted" in victim.wait_fenced()
    wait_until(lambda: "0x2" not in survivor.registrations(), "the registration to be taken back")
    victim.expect_refused_writes()
    assert target.disk.read(0, len(OLD)) == OLD


def test_writes_that_were_held_fail_even_if_the_target_would_take_them(host, target):
    survivor, victim = pair(host, target)
    victim.write(OLD)
    client = victim.connect("data")
    links = [link for proxy in victim.proxies for link in proxy.links]
    for link in links:
        link.hold()
    in_doubt = start_write(client, LATE, 0)
    wait_until(lambda: any(LATE in link.held for link in links), "the write to leave")
    for proxy in victim.proxies:
        proxy.refuse()
    for proxy in victim.proxies:
        proxy.cut()
    victim.wait_paths(0, 1)
    held = start_write(client, LATE, len(LATE))
    survivor.reservation("preempt", "2")
    survivor.reservation("release")
    for proxy in victim.proxies:
        proxy.up()
    # Not even unfencing the host at once lets them through.
    victim.reservation("register", "2")
    for write in (in_doubt, held):
        with pytest.raises(nbd.Error) as failure:
            finish(client, write)
        assert failure.value.errnum == errno.EPERM
    assert target.disk.read(0, 2 * len(OLD)) == OLD + bytes(len(OLD))


def test_a_target_that_loses_its_registrations_fences_the_host(host, target):
    node = Node(host, target, 1)
    assert node.reservation("register", "1")["registration"]["aptpl"]
    target.restart()
    node.write(OLD)
    target.stop()
    shutil.rmtree(target.daemon.state_dir / "reservations")
    target.start()
    assert "the target has lost them" in node.wait_fenced()
    node.expect_refused_writes()
    assert node.registrations() == {}


def test_a_lun_without_aptpl_is_registered_with_a_warning(host):
    served = Served(host)
    served.luns[1] = {"size": "8MiB"}
    Daemon(host, str(served))
    registered = Daemon(host, export("data", served.url())).command("reservation", "register", "data", "1")
    assert "refuses APTPL" in registered.log and "registered as 0x1" in registered.out


@against("own", *scaled([], ["lio"]))
def test_a_reservation_outlives_the_path_that_holds_it(host, peer):
    peer.add()
    node = Node(host, peer.start(), 1)
    node.reservation("register", "1")
    with fio.Load(host, node.uri("data"), depth=4) as load:
        # Only the holder's session may write under this type, so the reservation must follow the I/O.
        node.reservation("reserve", "--type", "exclusive-access")
        node.proxies[0].down()
        load.wait_progress()
        node.proxies[0].up()
        node.wait_paths()
        assert [path["state"] for path in node.export_status()["paths"]] == ["standby", "active"]
        node.command("path", "disable", node.urls[1])
        load.wait_progress()
        node.command("path", "enable", node.urls[1])
        node.wait_paths()
        node.reservation("release")
        node.reservation("reserve")
        node.proxies[0].down()
        node.wait_paths(0)
        assert node.reservation("release")["reservation"] is None
        load.wait_progress()


def test_fencing_does_not_wait_for_a_change(host, target):
    survivor, _ = pair(host, target)
    # A reload that reads its config from a pipe ends only when that is written.
    config = survivor.config.rename(survivor.config.with_suffix(".moved"))
    host.run(["mkfifo", survivor.config])
    pipe, survivor.config = survivor.config, config
    survivor.process.signal(signal.SIGHUP)
    survivor.wait_log("reloading")
    assert survivor.reservation("preempt", "2")["keys"] == [{"key": "0x1", "registrations": 2}]
    assert not survivor.lines("reloaded|ERROR")
    pipe.write_text(config.read_text())


def test_fencing_passes_over_a_mute_path(host, target):
    victim, survivor = pair(host, target, proxy=IscsiProxy, path_timeout="5m")
    mute = survivor.proxies[0]
    mute.links[0].hold()
    mute.seen.clear()
    assert survivor.reservation("preempt", victim.key)["reservation"]["key"] == survivor.key
    # The path's own check may have sent one too.
    assert len(mute.commands(RESERVE_IN)) <= 2 and survivor.export_status()["paths"][0]["state"] != "down"
    mute.links[0].release()


def test_refusals_name_their_cause(host, tgt):
    proxy = ScriptedLun(host, tgt.start(), lambda it: INVALID_OPCODE if it.op == RESERVE_IN else None)
    daemon = Daemon(host, export("data", tgt.url(via=proxy)), export("again", tgt.url(), durability="replay"))
    for arguments, status, cause in [
        ("register data 1", 1, "does not support READ KEYS"),
        ("register again 1", 1, "a replay would undo the writes of other hosts"),
        ("show dta", 1, 'did you mean "data"'),
        ("register data 0", 2, "not all zero"),
        ("reserve data --type 2", 2, "write-exclusive (1)"),
    ]:
        failed = daemon.command("reservation", *arguments.split(), check=False)
        assert failed.status == status and cause in failed.log, failed.describe()
