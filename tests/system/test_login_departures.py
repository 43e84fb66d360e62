"""Targets that depart from the standard in a login or in discovery, and that Linux can use."""

import itertools

import pytest
from harness import TARGET, KiB, MiB, fio, pattern
from harness.daemon import discover
from harness.pairings import serve
from harness.proxy import IscsiProxy, Pdu

NO_TAG = 0xFFFF_FFFF
FINAL = 0x80


def in_last_answer(change):
    def rewrite(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY and pdu.header[1] == 0x87:
            change(pdu)

    return rewrite


def answering(**keys):
    def change(pdu):
        pdu.keys |= keys

    return in_last_answer(change)


def odd_header(pdu):
    """Another task tag and ISID, no TSIH, and no zero after the last key."""
    pdu.header[8:16] = bytes(8)
    pdu.with_word(16, 7).data = pdu.data.rstrip(b"\0")


DEPARTURES = {
    "beyond the offer": answering(
        InitialR2T="No",
        MaxBurstLength=1 << 32,
        MaxConnections=4,
        DefaultTime2Retain=20,
        DataPDUInOrder="No",
        OFMarker="Yes",
    ),
    "below the range": answering(FirstBurstLength=0, MaxBurstLength=0, MaxRecvDataSegmentLength=258),
    "odd header": in_last_answer(odd_header),
}


@pytest.mark.parametrize("rewrite", DEPARTURES.values(), ids=DEPARTURES)
def test_a_harmless_departure_is_accepted(host, tgt, rewrite):
    proxy = IscsiProxy(host, tgt.start(), rewrite)
    handle = serve(tgt, via=proxy).connect("data")
    handle.pwrite(pattern(300 * KiB), 0)
    assert handle.pread(300 * KiB, 0) == tgt.disk.read(0, 300 * KiB) == pattern(300 * KiB)
    assert proxy.logins() == 1
    assert discover(host, tgt.portal(via=proxy))[0]["name"] == TARGET


def test_a_closed_command_window_is_asked_for_again(host, tgt):
    def no_window(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY:
            pdu.with_word(28, 0).with_word(32, 0)

    proxy = IscsiProxy(host, tgt.start(), no_window)
    assert serve(tgt, via=proxy, path_timeout="1h").connect("data").pread(512, 0) == bytes(512)
    assert proxy.logins() == 1


def test_several_r2ts_at_once_are_served_in_order(host, tgt):
    """Each R2T of tgt becomes four, with tags of their own. Their Data-Out is joined again."""
    parts, tags = {}, itertools.count(1)

    def split(pdu):
        if pdu.opcode == Pdu.R2T:
            start, length, wire = pdu.word(40), pdu.word(44), b""
            for offset in range(start, start + length, length // 4):
                tag, end = next(tags), offset + length // 4
                parts[tag] = (pdu.word(20), offset, end, end == start + length)
                wire += bytes(
                    Pdu(pdu.header).with_word(20, tag).with_word(40, offset).with_word(44, length // 4)
                )
            return wire
        if pdu.opcode == Pdu.DATA_OUT:
            tag, start, end, is_last = parts[pdu.word(20)]
            ends_part = pdu.word(40) + len(pdu.data) == end
            if pdu.word(36) * 512 != pdu.word(40) - start or bool(pdu.header[1] & FINAL) != ends_part:
                return b"misnumbered".ljust(48, b"\xff")
            pdu.with_word(20, tag).header[1] = FINAL if ends_part and is_last else 0
        # Segments this short use up the initiator's Data-Out PDUs, so that R2Ts have to wait.
        return answering(MaxOutstandingR2T=4, MaxRecvDataSegmentLength=512)(pdu)

    proxy = IscsiProxy(host, tgt.start(), split)
    fio.verify(host, serve(tgt, via=proxy).uri("data"), "--bs=512k", size=2 * MiB, backing=tgt.disk)
    assert parts and proxy.logins() == 1


def test_notices_and_pings_do_not_end_a_discovery(host, tgt):
    def chatter(pdu):
        if pdu.opcode != Pdu.TEXT_REPLY:
            return None
        header = bytes([0, FINAL]) + bytes(14) + NO_TAG.to_bytes(4) * 2 + pdu.header[24:]
        unasked = b"".join(bytes([opcode]) + header[1:] for opcode in (Pdu.ASYNC, Pdu.NOP_IN))
        return unasked * 4 + bytes(pdu)

    proxy = IscsiProxy(host, tgt.start(), chatter)
    assert discover(host, tgt.portal(via=proxy))[0]["name"] == TARGET


def test_a_redirect_to_a_wildcard_stays_on_the_host(host, tgt):
    behind = IscsiProxy(host, tgt.start(), address="127.0.0.3")

    def redirect(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY:
            pdu.with_word(36, 0x0101_0000).keys = {"TargetAddress": f"0.0.0.0:{behind.port},"}

    serve(tgt, via=IscsiProxy(host, tgt, redirect, behind.address))
    assert behind.logins() == 1
