"""An iSCSI initiator that does only what it is told, one PDU at a time, right or wrong."""

import hashlib
import select
import socket
import struct
from dataclasses import dataclass

from . import INITIATOR, TARGET
from .proxy import Pdu

NO_TAG = 0xFFFFFFFF
IMMEDIATE, FINAL, CONTINUE, READS, WRITES = 0x40, 0x80, 0x40, 0x40, 0x20
SIMPLE, ORDERED = 1, 2
TASK, TASK_REPLY, LOGOUT_REPLY, ASYNC, REJECT = 0x02, 0x22, 0x26, 0x32, 0x3F
ABORT_TASK, ABORT_TASK_SET, CLEAR_TASK_SET, LUN_RESET, WARM_RESET, COLD_RESET = 1, 2, 4, 5, 6, 7
# The flags of a login request: from one stage to the next, or staying in the first.
TO_OPERATIONAL, TO_FULL_FEATURE, IN_SECURITY = 0x81, 0x87, 0x00
GOOD, CHECK_CONDITION = 0, 2
BLOCK = 512
TEST_UNIT_READY = bytes(6)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


def read10(lba, blocks):
    return struct.pack(">BxIxHx", 0x28, lba, blocks)


def write10(lba, blocks):
    return struct.pack(">BxIxHx", 0x2A, lba, blocks)


def chap_response(identifier, secret, challenge):
    return "0x" + hashlib.md5(bytes([int(identifier)]) + secret.encode() + challenge).hexdigest()


def login_status(reply):
    assert reply.opcode == Pdu.LOGIN_REPLY
    return reply.word(36) >> 16


def sense_of(pdu):
    """The key, and ASC with ASCQ, of fixed-format sense in a data segment."""
    return (pdu.data[4] & 0x0F, int.from_bytes(pdu.data[14:16])) if pdu.data else None


@dataclass
class Outcome:
    pdus: list[Pdu]

    @property
    def status(self):
        return self.pdus[-1].header[3]

    @property
    def data(self):
        return b"".join(pdu.data for pdu in self.pdus if pdu.opcode == Pdu.DATA_IN)

    @property
    def sense(self):
        return sense_of(self.pdus[-1]) if self.pdus[-1].opcode == Pdu.RESPONSE else None

    @property
    def residual(self):
        """Above 0 for an overflow, below for an underflow."""
        last = self.pdus[-1]
        return last.word(44) * {0: 0, 4: 1, 2: -1}[last.header[1] & 6]


class Raw:
    """A connection to `served`, from the host. `source` is its own address."""

    def __init__(self, host, served, name=INITIATOR, isid=1, source=None):
        bound = source and (source, 0)
        self.socket = socket.create_connection((served.address, served.port), 60, bound)
        host.cleanup.callback(self.socket.close)
        self.name, self.isid = name, isid
        self.cmd_sn, self.max_cmd_sn, self.tag = 1, 0, 0
        self.exp_stat_sn = 0
        self.digests = False
        self.settled = {}
        self.answers_pings = True

    def _read(self, length):
        data = b""
        while len(data) < length:
            if not (more := self.socket.recv(length - len(data))):
                raise ConnectionResetError("the target closed the connection")
            data += more
        return data

    def frame(self, pdu):
        wire = bytes(pdu)
        if not self.digests:
            return wire
        return wire[:48] + crc32c(wire[:48]) + (wire[48:] + crc32c(wire[48:]) if pdu.data else b"")

    def _receive(self):
        header = self._read(48)
        assert not self.digests or self._read(4) == crc32c(header)
        length = int.from_bytes(header[5:8])
        data = self._read(length + -length % 4)
        assert not (self.digests and data) or self._read(4) == crc32c(data)
        return Pdu(header, data[:length])

    def send(self, *pdus):
        self.socket.sendall(b"".join(map(self.frame, pdus)))

    def receive(self):
        pdu = self._receive()
        self.max_cmd_sn = pdu.word(32)
        if pdu.has_status:
            self.exp_stat_sn = (pdu.word(24) + 1) & 0xFFFFFFFF
        if self.answers_pings and pdu.opcode == Pdu.NOP_IN and pdu.word(20) != NO_TAG:
            self.send(
                Pdu(bytes([Pdu.NOP_OUT | IMMEDIATE, FINAL]) + bytes(14) + pdu.header[16:24] + bytes(24))
            )
            return self.receive()
        return pdu

    def ask(self, pdu):
        self.send(pdu)
        return self.receive()

    def is_silent(self, seconds=0.5):
        return not select.select([self.socket], [], [], seconds)[0]

    def wait_closed(self):
        """Returns what the target sent before it closed."""
        pdus = []
        try:
            while True:
                pdus.append(self.receive())
        except ConnectionError:
            return pdus

    def request(self, opcode, flags=FINAL, data=b"", lun=0):
        """A PDU with a new tag and the next CmdSN."""
        self.tag += 1
        pdu = Pdu(bytes([opcode, flags]) + bytes(46), data).with_word(8, lun << 16)
        pdu.with_word(16, self.tag).with_word(20, NO_TAG).with_word(24, self.cmd_sn)
        if not opcode & IMMEDIATE:
            self.cmd_sn = (self.cmd_sn + 1) & 0xFFFFFFFF
        return pdu

    def login_request(self, flags, **keys):
        pdu = self.request(Pdu.LOGIN | IMMEDIATE, flags).with_word(16, 0).with_word(20, 0)
        pdu.header[8:14] = b"\x80" + self.isid.to_bytes(5)
        pdu.keys = keys
        return pdu

    def names(self, target=TARGET):
        """The keys that open a login. With no target it is for discovery."""
        session = {"TargetName": target} if target else {"SessionType": "Discovery"}
        return {"InitiatorName": self.name, **session}

    def challenge(self, target=TARGET):
        """Begins CHAP, and returns the target's identifier and challenge."""
        reply = self.ask(self.login_request(IN_SECURITY, **self.names(target), AuthMethod="CHAP"))
        assert reply.keys["AuthMethod"] == "CHAP"
        keys = self.ask(self.login_request(IN_SECURITY, CHAP_A=5)).keys
        return keys["CHAP_I"], bytes.fromhex(keys["CHAP_C"][2:])

    def try_login(self, target=TARGET, chap=None, **keys):
        """Returns the status."""
        if chap:
            identifier, challenge = self.challenge(target)
            proof = chap_response(identifier, chap.secret, challenge)
            reply = self.ask(self.login_request(TO_OPERATIONAL, CHAP_N=chap.user, CHAP_R=proof))
            if login_status(reply):
                return login_status(reply)
        reply = self.ask(self.login_request(TO_FULL_FEATURE, **({} if chap else self.names(target)), **keys))
        self.settled = reply.keys
        self.digests = self.settled.get("HeaderDigest") == "CRC32C"
        return login_status(reply)

    def login(self, target=TARGET, chap=None, luns=(1,), **keys):
        """Also takes the unit attentions that `luns` have for a new session."""
        assert self.try_login(target, chap, **keys) == 0
        for lun in luns if target else ():
            assert any(self.run(TEST_UNIT_READY, lun=lun).status == GOOD for _ in range(4))
        return self

    def command(self, cdb, flags=FINAL | SIMPLE, expected=0, data=b"", lun=1):
        pdu = self.request(Pdu.COMMAND, flags, data, lun).with_word(20, expected)
        pdu.with_word(28, self.exp_stat_sn)
        pdu.header[32 : 32 + len(cdb)] = cdb
        return pdu

    def write_command(self, lba, length, immediate=b"", flags=FINAL | SIMPLE, lun=1):
        return self.command(write10(lba, length // BLOCK), WRITES | flags, length, immediate, lun)

    def read_command(self, lba, length, flags=FINAL | SIMPLE, lun=1):
        return self.command(read10(lba, length // BLOCK), READS | flags, length, lun=lun)

    @staticmethod
    def data_out(cause, data, offset=0, number=0, flags=FINAL):
        """Data for an R2T, or unsolicited data for a command."""
        transfer_tag = cause.word(20) if cause.opcode == Pdu.R2T else NO_TAG
        pdu = Pdu(bytes([Pdu.DATA_OUT, flags]) + bytes(46), data).with_word(16, cause.word(16))
        return pdu.with_word(20, transfer_tag).with_word(36, number).with_word(40, offset)

    def answer(self, r2t, data):
        """Sends the part of `data` that the R2T asks for."""
        start, end = r2t.word(40), r2t.word(40) + r2t.word(44)
        for number, offset in enumerate(range(start, end, 8192)):
            stop = min(offset + 8192, end)
            self.send(self.data_out(r2t, data[offset:stop], offset, number, FINAL if stop == end else 0))

    def finish(self, count=1, data=None):
        """The outcomes of `count` commands by tag, in the order of their ends. `data` has writes by tag."""
        seen, ended = {}, {}
        while len(ended) < count:
            pdu = self.receive()
            tag = pdu.word(16)
            seen.setdefault(tag, []).append(pdu)
            if pdu.opcode == Pdu.R2T:
                self.answer(pdu, data[tag])
            elif pdu.opcode == Pdu.RESPONSE or (pdu.opcode == Pdu.DATA_IN and pdu.header[1] & 1):
                ended[tag] = Outcome(seen[tag])
        return ended

    def complete(self, command, data=None):
        self.send(command)
        return self.finish(1, {command.word(16): data})[command.word(16)]

    def run(self, cdb, expected=0, lun=1):
        return self.complete(
            self.command(cdb, FINAL | SIMPLE | (READS if expected else 0), expected, lun=lun)
        )

    def read(self, lba, length, lun=1):
        outcome = self.complete(self.read_command(lba, length, lun=lun))
        assert outcome.status == GOOD, outcome.sense
        return outcome.data

    def write(self, lba, data, lun=1):
        return self.complete(self.write_command(lba, len(data), lun=lun), data)

    def luns(self):
        data = self.run(struct.pack(">B5xIxx", 0xA0, 4096), 4096, lun=0).data
        return [int.from_bytes(data[at : at + 2]) & 0x3FFF for at in range(8, len(data), 8)]

    def task_request(self, function, victim=None, lun=1):
        pdu = self.request(TASK | IMMEDIATE, FINAL | function, lun=lun)
        return pdu.with_word(20, victim.word(16)).with_word(32, victim.word(24)) if victim else pdu

    def manage(self, function, victim=None, lun=1):
        """Returns the response code."""
        reply = self.ask(self.task_request(function, victim, lun))
        assert reply.opcode == TASK_REPLY
        return reply.header[2]

    def ping(self, data=b""):
        """Also proves that nothing else was due: the echo must be the next PDU."""
        reply = self.ask(self.request(Pdu.NOP_OUT | IMMEDIATE, data=data))
        assert (reply.opcode, reply.word(16)) == (Pdu.NOP_IN, self.tag)
        return reply.data

    def send_targets(self, which="All"):
        """Returns the addresses by target name, and the PDUs that it took."""
        request = self.request(Pdu.TEXT, data=f"SendTargets={which}\0".encode())
        replies = [self.ask(request)]
        while not replies[-1].header[1] & FINAL:
            more = self.request(Pdu.TEXT).with_word(16, request.word(16))
            replies.append(self.ask(more.with_word(20, replies[-1].word(20))))
        targets = {}
        for pair in filter(None, b"".join(reply.data for reply in replies).decode().split("\0")):
            key, _, value = pair.partition("=")
            if key == "TargetName":
                addresses = targets[value] = []
            else:
                addresses.append(value)
        return targets, replies


class RawIser(Raw):
    """The same over iWARP without CRC. It offers no keys unless `header` is changed."""

    HEADER = b"\x10" + bytes(27)

    def __init__(self, host, served, lacking=0xC0, **options):
        super().__init__(host, served, **options)
        self.socket.sendall(b"MPA ID Req Frame" + struct.pack(">BBHHHB3x", 0x10, 2, 8, 16, 1, lacking))
        reply = self._read(20)
        assert reply[:17] == b"MPA ID Rep Frame\x10"
        self._read(int.from_bytes(reply[18:]))
        self.sends, self.header, self.invalidated = 0, self.HEADER, None

    def message(self, payload):
        self.sends += 1
        fpdu = struct.pack(">HBB8xI4x", 18 + len(payload), 0x41, 0x43, self.sends) + payload
        return fpdu + bytes(-len(fpdu) % 4 + 4)

    def frame(self, pdu):
        return self.message(self.header + bytes(pdu)[: 48 + len(pdu.data)])

    def fpdu(self):
        """The next one, without its length and trailer."""
        length = int.from_bytes(self._read(2))
        fpdu = self._read(length + -(length + 2) % 4 + 4)[:length]
        if fpdu[1] & 0x0F == 7:
            raise ConnectionResetError("the target sent a Terminate")
        return fpdu

    def _receive(self):
        fpdu = self.fpdu()
        self.invalidated = int.from_bytes(fpdu[2:6]) if fpdu[1] & 0x0F == 4 else None
        return Pdu(fpdu[46:94], fpdu[94:])

    def offer_write(self, key, address):
        self.header = struct.pack(">B3xIQ12x", 0x18, key, address)

    def serve_read(self, request, data):
        """Answers the FPDU of an RDMA Read Request with a whole number of words."""
        self.socket.sendall(
            struct.pack(">HBB", 14 + len(data), 0xC1, 0x42) + request[18:30] + data + bytes(4)
        )

    def try_login(self, target=TARGET, chap=None, **keys):
        return super().try_login(target, chap, **{"RDMAExtensions": "Yes", **keys})
