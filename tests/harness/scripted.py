"""A proxy that answers some SCSI commands in the target's place, to imitate other LUNs."""

from .proxy import FLUSHES, READS, WRITES, IscsiProxy, Pdu

TEST_UNIT_READY, INQUIRY, START_UNIT, REPORT_LUNS = 0x00, 0x12, 0x1B, 0xA0
MODE_SENSE_6, MODE_SENSE_10, CAPACITY_10, CAPACITY_16 = 0x1A, 0x5A, 0x25, 0x9E
UNMAP, WRITE_SAME, REPORT_GROUPS, SET_GROUPS = 0x42, 0x93, 0xA3, 0xA4
IO = (*READS, *WRITES, *FLUSHES)

GOOD = b""
# Sense keys, each with its code and qualifier.
INVALID_OPCODE, INVALID_FIELD, INVALID_PARAMETER = (5, 0x20, 0), (5, 0x24, 0), (5, 0x26, 0)
NO_SUCH_LUN, INTERNAL_FAILURE = (5, 0x25, 0), (4, 0x44, 0)

_UNKNOWN_OPCODE = 0x02


class Command:
    def __init__(self, pdu):
        self.cdb, self.data, self.allowed = bytes(pdu.cdb), pdu.data, pdu.word(20)
        self.op, self.lun = pdu.cdb[0], pdu.header[9]
        self.page = self.cdb[2] if self.op == INQUIRY and self.cdb[1] & 1 else None

    @property
    def blocks(self):
        """Of a READ, WRITE, WRITE SAME or UNMAP."""
        if self.op == UNMAP:
            return int.from_bytes(self.data[16:20])
        return int.from_bytes(self.cdb[10:14] if self.op >= 0x80 else self.cdb[7:9])


class ScriptedLun(IscsiProxy):
    """`script` sees each `Command`, on one session at a time, and returns one of these:

    - None, to let the target answer;
    - a function, which changes the data of the target's answer;
    - data or a sense tuple, as the answer. The target then does not run the command.
    """

    def __init__(self, host, peer, script):
        self.script = script
        self.refused = []
        self._planned = {}
        super().__init__(host, peer, self._rewrite)

    def _rewrite(self, pdu):
        if pdu.opcode == Pdu.COMMAND:
            command = Command(pdu)
            answer = self.script(command)
            self._planned[pdu.tag] = command, answer
            if isinstance(answer, tuple):
                self.refused.append(command)
            if isinstance(answer, tuple | bytes):
                pdu.header[32] = _UNKNOWN_OPCODE
        elif pdu.opcode == Pdu.DATA_IN and isinstance(self._planned[pdu.tag][1], tuple | bytes):
            return b""  # tgt sends its buffer even for a command that it refuses
        elif pdu.has_status:
            command, answer = self._planned.pop(pdu.tag)
            if isinstance(answer, tuple):
                return pdu.as_status(2, answer)
            if callable(answer) and pdu.opcode == Pdu.DATA_IN:
                return pdu.as_data(bytes(answer(bytearray(pdu.data))), command.allowed)
            if isinstance(answer, bytes):
                return pdu.as_data(answer, command.allowed) if answer else pdu.as_status(0)
        return None


def patch(offset, value):
    """For a script: puts these bytes into the target's answer."""
    return lambda data: data[:offset] + value + data[offset + len(value) :]
