"""A session of iserd's target, PDU by PDU: data phases, the window, task management, bad input."""

import random
import struct

import pytest
from harness import INITIATOR, KiB, MiB, fio, pattern, raw, scaled, wait_until
from harness.daemon import Daemon
from harness.proxy import Pdu
from harness.raw import FINAL, GOOD, IMMEDIATE, NO_TAG, READS, SIMPLE, WRITES, Raw, RawIser
from harness.served import Served

ABORTED_COMMAND = 0x0B
WINDOW = 128
UNSOLICITED = {"InitialR2T": "No", "ImmediateData": "Yes", "FirstBurstLength": 65536}
DIGESTS = {"HeaderDigest": "CRC32C", "DataDigest": "CRC32C"}


class Bench:
    def __init__(self, host):
        self.host = host
        self.target = Served(host, "iscsi", "iser+tcp", crc=False)
        self.disk = self.target.add()
        self.daemon = Daemon(host, str(self.target))

    def login(self, initiator=Raw, isid=1, **keys):
        return initiator(self.host, self.target, isid=isid).login(**keys)


@pytest.fixture
def bench(host):
    return Bench(host)


def test_qemu_passes_verifying_fio_with_header_digests(bench, host):
    options = f"driver=iscsi,transport=tcp,portal={bench.target.authority},target={bench.target.name},lun=1"
    options += f",initiator-name={INITIATOR},header-digest=crc32c"
    socket = host.scratch / "qemu.nbd"
    host.spawn(["qemu-nbd", "-t", "--cache=none", "-k", socket, "--image-opts", options])
    wait_until(socket.exists, "qemu-nbd")
    fio.verify(host, f"nbd+unix:///?socket={socket}", backing=bench.disk)


def test_data_in_keeps_to_the_segment_and_burst_and_carries_the_status(bench):
    peer = bench.login(MaxRecvDataSegmentLength=1536, MaxBurstLength=4096, FirstBurstLength=4096)
    data = pattern(256 * KiB)
    outcome = peer.write(0, data)
    r2ts = outcome.pdus[:-1]
    assert [(r2t.word(36), r2t.word(40), r2t.word(44)) for r2t in r2ts] == [
        (number, number * 4096, 4096) for number in range(64)
    ]
    pdus = peer.complete(peer.read_command(0, len(data))).pdus
    assert b"".join(pdu.data for pdu in pdus) == data == bench.disk.read(0, len(data))
    shapes = [(len(pdu.data), pdu.header[1]) for pdu in pdus]
    assert shapes == [(1536, 0), (1536, 0), (1024, FINAL)] * 63 + [(1536, 0), (1536, 0), (1024, FINAL | 1)]
    assert [pdu.word(36) for pdu in pdus] == list(range(192))
    assert pdus[-1].word(24) == outcome.pdus[-1].word(24) + 1


def test_unsolicited_data_survives_a_wait_for_buffers(bench):
    peer = bench.login(**UNSOLICITED)
    writes = {}
    for number in range(6):
        data = pattern(4 * MiB, number)
        command = peer.write_command(number * len(data) // 512, len(data), data[:1024], SIMPLE)
        middle = peer.data_out(command, data[1024:8192], 1024, flags=0)
        peer.send(command, middle, peer.data_out(command, data[8192:16384], 8192, 1))
        writes[command.word(16)] = data
    for outcome in peer.finish(len(writes), writes).values():
        assert (outcome.pdus[0].word(40), outcome.status) == (16384, GOOD)
    assert bench.disk.read(0, 24 * MiB) == b"".join(writes.values())


def test_a_command_may_arrive_a_byte_at_a_time(bench):
    peer = bench.login(**DIGESTS)
    for byte in peer.frame(peer.write_command(1, 512, pattern(512))):
        peer.socket.send(bytes([byte]))
    assert peer.receive().header[3] == GOOD
    assert peer.read(1, 512) == pattern(512)
    assert peer.ping(b"odd") == b"odd"


@pytest.mark.parametrize(("offset", "which"), [(35, "header"), (100, "data")])
def test_a_damaged_pdu_ends_the_connection_and_writes_nothing(bench, offset, which):
    peer = bench.login(**DIGESTS)
    wire = bytearray(peer.frame(peer.write_command(0, 512, pattern(512))))
    wire[offset] ^= 1
    peer.socket.sendall(wire)
    assert peer.wait_closed() == []
    bench.daemon.wait_log(f"{which} digest")
    assert bench.disk.allocated() == 0


def test_residuals(bench):
    peer = bench.login()
    peer.write(0, pattern(1024))
    for expected, residual in [(0, 1024), (200, 824), (1024, 0), (5000, -3976)]:
        outcome = peer.complete(peer.command(raw.read10(0, 2), FINAL | READS, expected))
        assert (outcome.status, outcome.residual, outcome.data) == (GOOD, residual, pattern(1024)[:expected])
    surplus = peer.complete(peer.command(raw.write10(8, 1), FINAL | WRITES, 1024, b"s" * 1024))
    assert (surplus.status, surplus.residual) == (GOOD, -512)
    assert peer.read(8, 1024) == b"s" * 512 + bytes(512)
    past_the_end = peer.complete(peer.read_command(1 << 30, 512))
    assert (past_the_end.sense, past_the_end.residual, past_the_end.data) == ((5, 0x2100), -512, b"")


@pytest.mark.parametrize(
    ("length", "offset", "number", "code"),
    [(1024, 0, 1, 0x4705), (1024, 512, 0, 0x4B05), (2048, 0, 0, 0x0C0D), (512, 0, 0, 0x0C0D)],
    ids=["sequence", "offset", "too-much", "too-little"],
)
def test_wrong_data_out_fails_its_command_only(bench, length, offset, number, code):
    peer = bench.login()
    r2t = peer.ask(peer.write_command(0, 1024))
    assert raw.sense_of(peer.ask(peer.data_out(r2t, pattern(length), offset, number))) == (
        ABORTED_COMMAND,
        code,
    )
    assert peer.read(0, 4096) == bytes(4096)


@pytest.mark.parametrize("keys", [{"ImmediateData": "No"}, {"FirstBurstLength": 512}])
def test_immediate_data_beyond_the_agreement_fails_its_command(bench, keys):
    peer = bench.login(**keys)
    assert peer.complete(peer.write_command(0, 1024, pattern(1024))).sense == (ABORTED_COMMAND, 0x0C0C)
    assert peer.read(0, 1024) == bytes(1024)


def test_stray_pdus_are_rejected_or_dropped(bench):
    peer = bench.login()
    for opcode, reason in [(0x10, 4), (0x1C, 5), (Pdu.RESPONSE, 5)]:
        request = peer.request(opcode | IMMEDIATE, data=b"more")
        reply = peer.ask(request)
        assert (reply.opcode, reply.header[2], reply.data) == (raw.REJECT, reason, bytes(request.header))
    stray = peer.data_out(peer.request(Pdu.NOP_OUT | IMMEDIATE), pattern(20_000))
    for transfer_tag in (NO_TAG, 0, 255, 256, 1 << 31):
        peer.send(stray.with_word(20, transfer_tag))
    assert peer.ping(pattern(8192)) == pattern(8192)
    peer.socket.sendall(peer.frame(peer.read_command(0, 512))[:5] + b"\xff" * 43)
    assert peer.wait_closed() == []
    bench.daemon.wait_log("data segment of 16777215 bytes")


def test_random_pdus_harm_no_other_session(bench):
    bystander = bench.login(isid=2)
    generator = random.Random(3)
    for _ in range(scaled(40, 2000)):
        peer = bench.login(**UNSOLICITED, luns=())
        pdus = []
        for _ in range(60):
            length = generator.choice([0, 512, 4096, MiB])
            pdu = generator.choice(
                [
                    peer.write_command(0, length, pattern(min(length, 512)), generator.choice([0, FINAL, 2])),
                    peer.read_command(0, length),
                    peer.data_out(generator.choice(pdus or [peer.request(IMMEDIATE)]), pattern(512), 512),
                    peer.task_request(generator.choice([1, 1, 2, 3, 8]), pdus[-1] if pdus else None),
                ]
            )
            if pdu.opcode != raw.TASK and generator.random() < 0.3:
                pdu.header[generator.choice([1, *range(8, 48)])] = generator.randrange(256)
            pdus.append(pdu)
        peer.send(*pdus, peer.request(Pdu.LOGOUT | IMMEDIATE))
        while peer.receive().opcode != raw.LOGOUT_REPLY:
            pass
        peer.socket.close()
    bystander.ping()


def test_commands_outside_the_window_are_ignored(bench):
    peer = bench.login()
    assert peer.max_cmd_sn == peer.cmd_sn + WINDOW - 1
    for number in (peer.max_cmd_sn + 1, peer.cmd_sn - 1):
        peer.send(peer.write_command(0, 512, b"x" * 512).with_word(24, number))
        peer.cmd_sn -= 1
        peer.ping()
    assert peer.read(0, 512) == bytes(512)


def test_the_window_closes_when_full_and_reopens_across_the_wrap(bench, host):
    peer = Raw(host, bench.target)
    peer.cmd_sn = 0xFFFFFFFF - WINDOW // 2
    peer.login()
    peer.send(*(peer.write_command(lba, 512) for lba in range(WINDOW)))
    r2ts = [peer.receive() for _ in range(WINDOW)]
    assert peer.max_cmd_sn == peer.cmd_sn - 1 < WINDOW
    peer.ping()
    for r2t in r2ts:
        peer.answer(r2t, b"w" * 512)
    assert {outcome.status for outcome in peer.finish(WINDOW).values()} == {GOOD}
    peer.ping()  # a response does not offer the tasks whose responses leave in the same batch
    assert peer.max_cmd_sn == peer.cmd_sn + WINDOW - 1
    assert peer.read(0, WINDOW * 512) == b"w" * WINDOW * 512


def test_too_many_immediate_commands_are_rejected(bench):
    peer = bench.login()
    replies = []
    for lba in range(2 * WINDOW):
        command = peer.write_command(lba, 512)
        command.header[0] |= IMMEDIATE
        peer.cmd_sn -= 1
        replies.append(peer.ask(command))
    assert replies[0].opcode == Pdu.R2T and (replies[-1].opcode, replies[-1].header[2]) == (raw.REJECT, 6)
    assert peer.manage(raw.ABORT_TASK_SET) == 0
    assert peer.read(0, 512) == bytes(512)


def test_an_initiator_that_never_reads_is_dropped_alone(bench):
    peer, bystander = bench.login(), bench.login(isid=2)
    peer.send(*(peer.read_command(0, 4 * MiB) for _ in range(WINDOW)))
    assert bystander.read(0, 512) == bytes(512)
    with pytest.raises(ConnectionError):
        for _ in range(100_000):
            peer.send(peer.request(Pdu.NOP_OUT | IMMEDIATE, data=bytes(8192)))
    bench.daemon.wait_log("does not read the answers")
    bystander.ping()


def test_an_ordered_command_neither_overtakes_nor_is_overtaken(bench):
    peer = bench.login()
    r2t = peer.ask(peer.write_command(0, 512))
    read = peer.read_command(0, 512, FINAL | raw.ORDERED)
    peer.send(read, peer.write_command(0, 512, b"2" * 512))
    peer.ping()
    peer.answer(r2t, b"1" * 512)
    assert peer.finish(3)[read.word(16)].data == b"1" * 512
    assert peer.read(0, 512) == b"2" * 512


@pytest.mark.parametrize(
    "function", [raw.ABORT_TASK, raw.ABORT_TASK_SET, raw.CLEAR_TASK_SET, raw.LUN_RESET, raw.WARM_RESET]
)
def test_data_that_comes_after_an_abort_is_not_written(bench, function):
    peer = bench.login()
    write = peer.write_command(0, 512)
    r2t = peer.ask(write)
    assert peer.manage(function, write) == 0
    peer.answer(r2t, b"x" * 512)
    peer.ping()
    assert peer.manage(raw.ABORT_TASK, write) == 1
    assert peer.max_cmd_sn == peer.cmd_sn + WINDOW - 1
    assert bench.disk.allocated() == 0


def test_a_reset_stops_the_half_received_write_of_another_session(bench):
    writer, resetter = bench.login(), bench.login(isid=2)
    wire = writer.frame(writer.data_out(writer.ask(writer.write_command(0, 4096)), pattern(4096)))
    writer.socket.sendall(wire[:2000])
    assert resetter.manage(raw.LUN_RESET) == 0
    writer.socket.sendall(wire[2000:])
    assert writer.receive().header[3] == 0x40
    assert writer.run(raw.TEST_UNIT_READY).sense[0] == 6
    assert bench.disk.allocated() == 0


def test_a_cold_reset_ends_every_session(bench):
    resetter, other = bench.login(), bench.login(RawIser, isid=2)
    assert [resetter.manage(function) for function in (3, 8, 100)] == [5, 4, 5]
    assert resetter.manage(raw.COLD_RESET) == 0
    assert resetter.wait_closed() == other.wait_closed() == []
    bench.login()


def test_a_logout_aborts_what_is_left(bench):
    peer = bench.login()
    r2t = peer.ask(peer.write_command(0, 512))
    assert peer.ask(peer.request(Pdu.LOGOUT, FINAL | 2)).header[2] == 2
    reply = peer.ask(peer.request(Pdu.LOGOUT))
    assert (reply.opcode, reply.header[2]) == (raw.LOGOUT_REPLY, 0)
    peer.answer(r2t, b"x" * 512)
    assert peer.wait_closed() == []
    bench.daemon.wait_log("logged out")
    assert bench.disk.allocated() == 0


def test_iser_takes_immediate_data_and_keeps_its_replies_small(bench):
    peer = bench.login(RawIser, TargetRecvDataSegmentLength=262144, InitialR2T="No", HeaderDigest="None")
    assert (peer.settled["TargetRecvDataSegmentLength"], peer.settled["InitialR2T"]) == ("8192", "Yes")
    assert peer.complete(peer.write_command(0, 8192, pattern(8192))).status == GOOD
    assert bench.disk.read(0, 8192) == pattern(8192)
    assert peer.ping(pattern(1000)) == pattern(1000)[:128]
    assert list(peer.send_targets()[0]) == [bench.target.name]
    for keyless in (peer.read_command(0, 512), peer.write_command(0, 1024, bytes(512))):
        assert peer.complete(keyless).sense == (ABORTED_COMMAND, 0x0E03)
    assert bench.disk.read(0, 8192) == pattern(8192)


@pytest.mark.parametrize(
    "damage",
    [
        lambda message: message[:75],
        lambda message: message[:-1],
        lambda message: message + bytes(5),
        lambda message: b"\x20" + message[1:],
        lambda message: message[:32] + b"\xff" + message[33:],
        lambda message: message[:32] + struct.pack(">I", 20_000) + message[36:] + bytes(20_000 - 512),
    ],
    ids=["no-header", "short", "long", "hello", "absent-ahs", "over-the-buffer"],
)
def test_iser_lengths_are_checked_against_the_bytes_received(bench, damage):
    peer = bench.login(RawIser)
    peer.socket.sendall(peer.message(damage(peer.HEADER + bytes(peer.write_command(0, 512, pattern(512))))))
    assert peer.wait_closed() == []
    bench.daemon.wait_log("the session of .* ended")
    assert bench.disk.allocated() == 0


@pytest.mark.parametrize(("lacking", "invalidated"), [(0x80, 77), (0xC0, None), (0x00, None)])
def test_iser_fetches_the_rest_of_a_write_and_invalidates_only_if_asked(bench, host, lacking, invalidated):
    peer = RawIser(host, bench.target, lacking).login()
    data = pattern(4096)
    peer.offer_write(77, 0x5000)
    peer.send(peer.write_command(0, len(data), data[:1024]))
    request = peer.fpdu()
    assert struct.unpack(">IIQ", request[30:]) == (3072, 77, 0x5000)
    peer.serve_read(request, data[1024:])
    assert (peer.receive().header[3], peer.invalidated) == (GOOD, invalidated)
    assert bench.disk.read(0, len(data)) == data
    peer.ping()
    assert peer.invalidated is None


def test_an_abort_waits_for_its_rdma_read_and_holds_up_no_other_session(bench):
    peer, other = bench.login(RawIser), bench.login(isid=2)
    peer.offer_write(77, 0x5000)
    write = peer.write_command(0, 512)
    peer.send(write)
    request = peer.fpdu()
    peer.send(peer.task_request(raw.ABORT_TASK, write))
    peer.ping()
    assert other.manage(raw.LUN_RESET) == 0
    assert peer.is_silent()
    peer.serve_read(request, pattern(512))
    reply = peer.receive()
    assert (reply.opcode, reply.header[2]) == (raw.TASK_REPLY, 0)
    peer.ping()
    assert bench.disk.allocated() == 0
