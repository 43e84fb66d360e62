"""SCSI commands for a raw initiator, beyond reads and writes."""

import struct

from .raw import FINAL, GOOD, SIMPLE, TEST_UNIT_READY, WRITES

CONFLICT = 0x18
REGISTER, RESERVE, RELEASE, PREEMPT = 0, 1, 2, 4
WRITE_EXCLUSIVE, EXCLUSIVE_ACCESS = 1, 3
# Sense keys, each with its code and qualifier.
WRITE_ERROR, READ_ERROR = (3, 0x0C00), (3, 0x1100)
NO_SUCH_LUN, CAPACITY_CHANGED = (5, 0x2500), (6, 0x2A09)
WRITE_PROTECTED, OUT_OF_SPACE = (7, 0x2700), (7, 0x2707)
COPY_UNREACHABLE = (10, 0x0804)


def send(peer, cdb, data, lun=1):
    return peer.complete(peer.command(cdb, FINAL | SIMPLE | WRITES, len(data), lun=lun), data)


def ask(peer, cdb, lun=1):
    outcome = peer.run(cdb, 255, lun)
    assert outcome.status == GOOD, outcome.sense
    return outcome.data


def is_ready(peer, lun=1):
    """Takes the LUN's unit attentions, and tells whether it then answers."""
    return any(peer.run(TEST_UNIT_READY, lun=lun).status == GOOD for _ in range(4))


def vital_page(peer, code, lun=1):
    return ask(peer, bytes([0x12, 1, code, 0, 255, 0]), lun)[4:]


def serial(peer, lun=1):
    return vital_page(peer, 0x80, lun).decode()


def naa(peer, lun=1):
    page = vital_page(peer, 0x83, lun)
    return page[4 : 4 + page[3]]


def capacity(peer, lun=1):
    last, block_size = struct.unpack_from(">QI", ask(peer, struct.pack(">BB8xIxx", 0x9E, 0x10, 32), lun))
    return (last + 1) * block_size


def flush(peer, lun=1):
    return peer.run(b"\x35" + bytes(9), lun=lun)


def unmap(peer, lba, blocks, lun=1):
    return send(peer, struct.pack(">B6xHx", 0x42, 24), struct.pack(">HH4xQI4x", 22, 16, lba, blocks), lun)


def reserve_out(peer, action, key=0, new_key=0, kind=0, persist=False):
    parameters = struct.pack(">QQ4xB3x", key, new_key, persist)
    return send(peer, struct.pack(">BBBxxIx", 0x5F, action, kind, len(parameters)), parameters)


def reserve(peer, key, persist=False):
    """Registers, and takes exclusive access."""
    assert reserve_out(peer, REGISTER, new_key=key, persist=persist).status == GOOD
    assert reserve_out(peer, RESERVE, key, kind=EXCLUSIVE_ACCESS).status == GOOD


def generation(peer):
    return int.from_bytes(ask(peer, struct.pack(">B6xHx", 0x5E, 255))[:4])


def registered_keys(peer):
    return [key for (key,) in struct.iter_unpack(">Q", ask(peer, struct.pack(">B6xHx", 0x5E, 255))[8:])]


def copy(peer, source, destination, blocks):
    """Copies the first blocks of 512 bytes between two LUNs, given by their NAA designators."""
    devices = b"".join(
        struct.pack(">B3xBBxB20sI", 0xE4, 1, 3, len(lun), lun, 512) for lun in (source, destination)
    )
    segment = struct.pack(">BxHHHxxH16x", 2, 24, 0, 1, blocks)
    parameters = struct.pack(">xBH4xI4x", 0x18, len(devices), len(segment)) + devices + segment
    return send(peer, struct.pack(">B9xIxx", 0x83, len(parameters)), parameters)
