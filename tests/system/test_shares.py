"""LUNs that share a session: one that hangs or is full does not hold up the others."""

from harness import TARGET, KiB, MiB, pattern, wait_until
from harness.daemon import Daemon, export, finish, is_done, start_write, table
from harness.proxy import IscsiProxy, Pdu
from harness.sick import ABORT_TASK, LUN_RESET, SILENCE, TASK_SET_FULL, SickTarget

import nbd


def exports(target, luns, **keys):
    return [export(f"lun{lun}", target.url(lun), **keys) for lun in luns]


def start_reads(handle, count):
    return [handle.aio_pread(nbd.Buffer(512), number * 512) for number in range(count)]


def read(handle):
    finish(handle, *start_reads(handle, 1))


def test_luns_that_answer_neither_writes_nor_aborts_stay_stuck_on_their_own(host):
    target = SickTarget(host, luns=5, window=32)
    daemon = Daemon(host, *exports(target, range(5), command_timeout="1s"))
    good, *hung = (daemon.connect(f"lun{lun}") for lun in range(5))
    read(good)
    target.script = lambda command: SILENCE if command.lun and command.is_io else None
    target.manage = lambda function, lun: SILENCE
    writes = [(each, start_write(each, pattern(512), at * 512)) for each in hung[1:] for at in range(40)]

    def has_had(function, *luns):
        read(good)
        return {(function, lun) for lun in luns} <= set(target.managed)

    wait_until(lambda: has_had(ABORT_TASK, 2, 3, 4), "an abort for each LUN that has writes")
    start_reads(hung[0], 1)
    wait_until(lambda: has_had(LUN_RESET, 1), "a reset of the LUN that has only a read")
    assert {lun for function, lun in target.managed if function == LUN_RESET} == {1}
    daemon.wait_log(r"resetting LUN 1 of iscsi://127\.0\.0\.1:\d+/iqn\.")
    read(good)
    assert not any(is_done(*write) for write in writes[::40])
    target.heal()
    for write in writes:
        finish(*write)
    assert target.read(4, 39 * 512, 512) == pattern(512)
    assert len(target.sessions) == 1


def test_a_lun_that_is_exported_later_gets_room_from_one_that_hangs(host):
    target = SickTarget(host, window=16)
    daemon = Daemon(host, *exports(target, [0], command_timeout="1h"))
    hung = daemon.connect("lun0")
    target.script = lambda command: SILENCE if command.lun == 0 and command.is_io else None
    reads = start_reads(hung, 32)
    wait_until(lambda: len(target.waiting()) == 16, "one export to fill the window")
    target.luns = 2
    daemon.reload(*exports(target, [0, 1], command_timeout="1h"))
    read(daemon.connect("lun1"))
    assert set(target.managed) == {(ABORT_TASK, 0)}
    target.heal()
    for cookie in reads:
        finish(hung, cookie)


def test_commands_that_meet_a_full_task_set_keep_their_place(host):
    target = SickTarget(host)
    handle = Daemon(host, *exports(target, [0])).connect("lun0")
    read(handle)
    target.script = lambda command: TASK_SET_FULL if len(target.waiting()) > 4 else SILENCE
    reads, served = start_reads(handle, 64), []

    def serve_one():
        with target.lock:
            for command in target.waiting()[:1]:
                served.append(command.offset // 512)
                command.finish()
        return len(served) == len(reads)

    wait_until(serve_one, "every read", timeout=60)
    for cookie in reads:
        finish(handle, cookie)
    assert max(turn - number for turn, number in enumerate(served)) < 32


def test_a_session_comes_up_while_lun_0_answers_nothing(host):
    target = SickTarget(host, luns=2)
    target.script = lambda command: None if command.lun else SILENCE
    read(Daemon(host, *exports(target, [1])).connect("lun1"))


def test_a_fence_that_waits_for_its_lun_does_not_keep_the_others_from_logging_in(host):
    target = SickTarget(host, portals=2, luns=2)
    both = export("lun1", target.url(1, portal=0), target.url(1, portal=1), quarantine="1h")
    daemon = Daemon(host, *exports(target, [0]), both)
    good, hung = daemon.connect("lun0"), daemon.connect("lun1")
    wait_until(daemon.is_healthy, "every path")
    target.script = lambda command: SILENCE if command.lun else None
    target.manage = lambda function, lun: SILENCE
    write = start_write(hung, pattern(4 * KiB), 0)
    (lost,) = wait_until(lambda: [each for each in target.waiting() if each.is_write], "the write")
    lost.session.cut()
    read(good)
    assert not is_done(hung, write)
    target.heal()
    finish(hung, write)


def test_discovery_finds_the_luns_beside_one_that_hangs(host, tgt):
    swallowed = set()

    def rewrite(pdu):
        if pdu.opcode == Pdu.TEXT_REPLY:
            pdu.data = pdu.data.replace(b":%d," % tgt.port, b":%d," % proxy.port)
            return pdu
        if pdu.opcode == Pdu.COMMAND and pdu.header[9] == 1:
            swallowed.add(pdu.tag)
        return b"" if pdu.opcode in (Pdu.RESPONSE, Pdu.DATA_IN) and pdu.tag in swallowed else None

    tgt.start().admin("-m", "logicalunit", "-t", 1, "-l", 2, "-o", "new", "-b", host.disk(MiB))
    proxy = IscsiProxy(host, tgt, rewrite)
    portal = f"iscsi://{proxy.address}:{proxy.port}"
    daemon = Daemon(host, table("[[discover]]", portal=portal, command_timeout="1h"))
    read(daemon.connect(f"{TARGET}/2"))
    assert swallowed and not daemon.is_up(f"{TARGET}/1")
    (target,) = daemon.status()["discovery"][0]["targets"]
    assert target["state"] == "up" and not target["healthy"]
    assert any("LUN 1 does not answer" in problem["message"] for problem in target["problems"])
