"""Data goes through the initiator intact, on every transport and whatever the login settles."""

import pytest
from harness import SOAK, TARGET, GiB, KiB, MiB, fio, kernel, pattern, scaled, wait_until
from harness.cards import REMOTE_READ, Card
from harness.daemon import Daemon, discover, export
from harness.pairings import PAIRINGS, against, serve
from harness.proxy import READS, WRITES, IscsiProxy, Pdu, Proxy

import nbd

MPA_FLAGS, MPA_CRC = 16, 0x40


@against(
    *(name for name in PAIRINGS if name != "lio-iwarp"),
    sanitized=["lio-rxe"],
    smoke=["tgt", "own", "own-iwarp"],
)
def test_verifying_fio(peer):
    disk = peer.add()
    daemon = serve(peer)
    fio.verify(peer.client, daemon.uri("data"), backing=disk)
    assert not daemon.lines("path is down")


@against("lio-iwarp")
@pytest.mark.parametrize("crc", [True, False])
def test_verifying_fio_on_the_built_in_iwarp(host, peer, crc):
    disk = peer.add()
    proxy = Proxy(host, peer)
    fio.verify(host, serve(peer, via=proxy, crc=crc).uri("data"), backing=disk)
    (link,) = proxy.links
    assert bool(link.head["server"][MPA_FLAGS] & MPA_CRC) == crc


@against("lio-rxe")
@pytest.mark.parametrize("keys", ["per-command", "arena"])
def test_keys(guest, peer, keys):
    """The imitated card shows what the target was given: a window for each command, or the whole arena."""
    card, disk = Card(guest, "mlx5"), peer.add()
    daemon = Daemon(guest, export("data", peer.start().url(), keys=keys), prefix=card.prefix)
    size = scaled(8 * MiB, 24 * MiB)
    fio.verify(guest, daemon.wait_up("data"), backing=disk, size=size)
    (path,) = daemon.status()["exports"][0]["paths"]
    assert (path["rdma"]["keys"], path["rdma"]["fallback"]) == (keys, None)
    exposed = [region for region in card.events("region") if region["access"] & REMOTE_READ]
    binds = card.counters().binds
    if keys == "arena":
        assert exposed and binds == 0
    else:
        # Reading the data back takes at least one command for each 512 KiB.
        assert not exposed and binds >= size // (512 * KiB)


@against("lio-rxe", "lio-siw", "tgt-rxe")
def test_ext4_through_nbd_client(guest, peer):
    disk = peer.add()
    kernel.ext4_round_trip(guest, kernel.nbd_attach(guest, serve(peer), "data"), disk)


@against("tgt", "lio")
@pytest.mark.parametrize(
    "digests", [["HeaderDigest"], ["DataDigest"], ["HeaderDigest", "DataDigest"]], ids="+".join
)
def test_digests(host, peer, digests):
    disk = peer.add(parameters=dict.fromkeys(digests, "CRC32C"))
    daemon = serve(peer, header_digest="HeaderDigest" in digests, data_digest="DataDigest" in digests)
    fio.verify(host, daemon.uri("data"), backing=disk, size=24 * MiB)
    assert not daemon.lines("path is down")


@pytest.mark.parametrize(("digest", "position"), [("Header", 20), ("Data", 2000)])
def test_a_wrong_digest_ends_the_connection_and_the_read_is_repeated(host, tgt, digest, position):
    tgt.targets[TARGET].parameters[f"{digest}Digest"] = "CRC32C"
    proxy = Proxy(host, tgt)
    daemon = serve(tgt, via=proxy, **{f"{digest.lower()}_digest": True})
    handle = daemon.connect("data")
    handle.pwrite(pattern(4096), 0)
    (link,) = proxy.links
    link.flip_from_server(position)
    assert handle.pread(4096, 0) == pattern(4096)
    daemon.wait_log(f"(?i){digest} digest")


@against("tgt", "lio")
@pytest.mark.parametrize(
    "parameters",
    [
        {"InitialR2T": "Yes", "ImmediateData": "No"},
        {"InitialR2T": "No", "ImmediateData": "No", "FirstBurstLength": "12288"},
        {
            "InitialR2T": "No",
            "MaxRecvDataSegmentLength": "1024",
            "FirstBurstLength": "4096",
            "MaxBurstLength": "16384",
        },
    ],
    ids=["r2t-only", "unsolicited", "small-segments"],
)
def test_ways_of_sending_write_data(host, peer, parameters):
    disk = peer.add(parameters=parameters)
    daemon = serve(peer)
    fio.verify(host, daemon.uri("data"), "--bsrange=512-300k", backing=disk, size=8 * MiB)
    assert not daemon.lines("path is down")


@against("tgt", "lio")
def test_concurrent_small_writes_to_large_blocks(host, peer):
    disk = peer.add(block_size=4096)
    uri = serve(peer).uri("data")
    fio.verify(host, uri, "--bs=512", backing=disk, size=256 * KiB)
    fio.verify(host, uri, "--bssplit=512/40:1536/30:4608/20:9728/10", backing=disk, size=2 * MiB)


@against("tgt", "lio")
def test_luns_have_the_numbers_that_their_administrator_gave(host, peer):
    disks = {lun: peer.add(lun=lun, size=MiB) for lun in (1, 255, 256, 300, 16383)}
    (found,) = discover(host, peer.start().portal())
    assert [lun["lun"] for lun in found["luns"]] == list(disks)
    daemon = Daemon(host, *(export(f"lun{lun}", peer.url(lun=lun)) for lun in disks))
    for lun, disk in disks.items():
        daemon.connect(f"lun{lun}").pwrite(pattern(512, lun), 0)
        assert disk.read(0, 512) == pattern(512, lun)


@against("tgt", "lio")
def test_a_lun_above_two_tebibytes(peer):
    disk = peer.add(size=3072 * GiB)
    handle = serve(peer).connect("data")
    assert handle.get_size() == disk.size
    for offset in (2048 * GiB - 4096, disk.size - 8192):
        handle.pwrite(pattern(8192, offset), offset)
        assert handle.pread(8192, offset) == disk.read(offset, 8192) == pattern(8192, offset)


@against("tgt", "lio")
def test_write_protection_comes_from_the_lun(peer):
    peer.add(read_only=True)
    handle = serve(peer).connect("data")
    assert handle.is_read_only()
    with pytest.raises(nbd.Error, match="not permitted"):
        handle.pwrite(pattern(512), 0)
    assert handle.pread(512, 0) == bytes(512)


BUSY, TASK_SET_FULL, CHECK_CONDITION = 0x08, 0x28, 0x02
TRANSIENT = {"busy": (BUSY,), "full": (TASK_SET_FULL,), "attention": (CHECK_CONDITION, (6, 0x2F, 0))}


@pytest.mark.parametrize("status", TRANSIENT.values(), ids=TRANSIENT)
def test_transient_statuses_are_retried_within_a_bound(host, tgt, status):
    proxy = IscsiProxy(host, tgt)
    handle = serve(tgt, via=proxy, hold="2s").connect("data")
    proxy.tamper(WRITES, lambda pdu: pdu.as_status(*status), times=3)
    handle.pwrite(pattern(512), 0)
    assert len(proxy.commands(*WRITES)) == 4
    if SOAK:  # the bound is a minute
        proxy.tamper(WRITES, lambda pdu: pdu.as_status(*status), times=1_000_000)
        with pytest.raises(nbd.Error, match="Input/output error"):
            handle.pwrite(pattern(512), 0)


def test_a_medium_error_fails_only_its_request(host, tgt):
    proxy = IscsiProxy(host, tgt)
    handle = serve(tgt, via=proxy).connect("data")
    proxy.tamper(READS, lambda pdu: pdu.as_status(CHECK_CONDITION, (3, 0x11, 0)), times=100)
    with pytest.raises(nbd.Error, match="Input/output error"):
        handle.pread(512, 0)
    proxy.rewrite = None
    assert handle.pread(512, 0) == bytes(512)
    assert proxy.logins() == 1


def test_a_residual_is_an_error_and_never_stale_bytes(host, tgt):
    def short(pdu):
        underflow = 0x02
        pdu.header[1] |= underflow
        pdu.data = pdu.data[:512]
        return pdu.with_word(44, 3584)

    proxy = IscsiProxy(host, tgt)
    handle = serve(tgt, via=proxy).connect("data")
    proxy.tamper(READS, short, times=1000)
    with pytest.raises(nbd.Error, match="Input/output error"):
        handle.pread(4096, 0)


def test_pings_keep_an_idle_session_up(host, tgt):
    tgt.targets[TARGET].parameters |= {"nop_interval": "1", "nop_count": "30"}
    proxy = IscsiProxy(host, tgt)
    serve(tgt, via=proxy, path_timeout="3s")

    def pings(answering):
        return [pdu for pdu in proxy.sent(Pdu.NOP_OUT) if (pdu.tag == 0xFFFFFFFF) == answering]

    wait_until(lambda: pings(answering=True), "an answer to the target's ping")
    tgt.admin("-m", "target", "-o", "update", "-t", 1, "-n", "nop_interval", "-v", 0)
    wait_until(lambda: len(pings(answering=False)) >= 2, "the initiator's pings")
    first, second = pings(answering=False)[:2]
    assert first.tag != second.tag
    assert proxy.logins() == 1
