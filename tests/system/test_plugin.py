"""The nbdkit plugin, under nbdkit itself and its filters."""

import json
import signal
import struct

import pytest
from harness import TARGET, KiB, MiB, fio, pattern, scaled, wait_until
from harness.daemon import MUTUAL, finish, start_write
from harness.machine import free_port
from harness.nbdkit import Nbdkit, command
from harness.pairings import against
from harness.proxy import FLUSHES, WRITES, IscsiProxy, Pdu, Proxy
from harness.tgt import Tgt

import nbd

pytestmark = pytest.mark.unsanitized

FUA_BIT = 0x08
NOWHERE = f"iscsi://127.0.0.1:1/{TARGET}/1"


def fill(disk, data, offset=0):
    with disk.path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def refusal(host, *parameters):
    """What nbdkit says instead of going into the background."""
    options = ["--unix", host.scratch / host.unique("socket"), "--run", "echo served"]
    process = host.run(command(*parameters, options=options), check=False)
    assert process.status == 1 and not process.out, process.describe()
    return process.log


@against("tgt", "own-iwarp")
def test_verifying_fio(host, peer):
    disk = peer.add()
    fio.verify(host, Nbdkit(host, peer.start().url()).uri, backing=disk)


@against("lio-rxe")
def test_rdma_works_after_nbdkit_has_forked(guest, peer):
    disk = peer.add(size=4 * MiB)
    source = guest.shared / "source"
    source.write_bytes(pattern(disk.size))
    run = f'nbdcopy --flush {source} "$uri" && nbdcopy "$uri" - | cmp - {source}'
    guest.run(command(peer.start().url(), options=["--unix", "-", "--run", run]))
    assert disk.read(0, disk.size) == source.read_bytes()


def test_what_a_client_is_told(host, tgt):
    tgt.add(lun=2, size=MiB, read_only=True, thin=False)
    tgt.start()
    plain, locked = (
        json.loads(host.run(["nbdinfo", "--json", Nbdkit(host, tgt.url(lun=lun)).uri]).out)["exports"][0]
        for lun in (1, 2)
    )
    assert plain["export-size"] == tgt.disk.size and not plain["is_read_only"]
    assert all(plain[f"can_{what}"] for what in ("flush", "fua", "trim", "zero", "multi_conn"))
    sizes = [plain[f"block_size_{which}"] for which in ("minimum", "preferred", "maximum")]
    assert sizes == [1, 4096, 32 * MiB]
    assert tgt.disk.path.name in plain["description"]
    assert locked["is_read_only"] and not locked["can_trim"]


def test_unaligned_requests_and_nbdkits_largest(host, tgt):
    disk = tgt.add(size=80 * MiB)
    handle = Nbdkit(host, tgt.start().url()).connect()
    for length, offset in [(3, 510), (64 * MiB, 4097)]:
        data = pattern(length)
        handle.pwrite(data, offset)
        assert handle.pread(length, offset) == data == disk.read(offset, length)


@against("tgt", "own")
def test_trim_zero_and_extents(host, peer):
    disk = peer.add(size=4 * MiB)
    server = Nbdkit(host, peer.start().url())
    handle = server.connect()
    handle.pwrite(pattern(4 * MiB), 0)
    handle.trim(MiB, MiB)
    handle.zero(MiB, 3 * MiB, nbd.CMD_FLAG_NO_HOLE)
    assert disk.read(3 * MiB, MiB) == bytes(MiB) and disk.allocated() == 3 * MiB
    found = json.loads(host.run(["nbdinfo", "--map", "--json", server.uri]).out)
    assert [(each["offset"], each["length"]) for each in found if each["type"] & 1] == [(MiB, MiB)]


def test_fua_and_flush_reach_the_target_and_the_exit_flushes_and_logs_out(host):
    tgt = Tgt(host)
    tgt.add(size=MiB)
    proxy = IscsiProxy(host, tgt.start())
    server = Nbdkit(host, tgt.url(via=proxy))
    handle = server.connect()
    proxy.seen.clear()
    handle.pwrite(pattern(4 * KiB), 0, nbd.CMD_FLAG_FUA)
    (write,) = proxy.commands(*WRITES)
    assert write.cdb[1] & FUA_BIT or proxy.commands(*FLUSHES)

    for finish_off in (handle.flush, server.stop):
        handle.pwrite(pattern(4 * KiB), 0)
        proxy.seen.clear()
        finish_off()
        assert proxy.commands(*FLUSHES)
    assert proxy.sent(Pdu.LOGOUT) and not server.process.lines("iserd")


def test_a_read_over_tls(host, tgt):
    tgt.start()
    data = pattern(MiB)
    fill(tgt.disk, data)
    keys = host.scratch / "keys.psk"
    keys.write_text(f"alice:{pattern(32).hex()}\n")
    server = Nbdkit(host, tgt.url(), options=["--tls=require", f"--tls-psk={keys}"])
    with pytest.raises(nbd.Error):
        server.connect()
    handle = nbd.NBD()
    handle.set_uri_allow_local_file(True)
    handle.connect_uri(f"nbds+unix://alice@/?socket={server.socket}&tls-psk-file={keys}")
    assert handle.get_tls_negotiated() and handle.pread(MiB, 0) == data
    handle.shutdown()


def test_a_read_through_the_partition_filter(host, tgt):
    tgt.start()
    linux, data = 0x83, pattern(2 * MiB)
    entries = [struct.pack("<4xB3xII", linux, start // 512, len(data) // 512) for start in (MiB, 4 * MiB)]
    fill(tgt.disk, b"".join(entries).ljust(64, b"\0") + b"\x55\xaa", 446)
    fill(tgt.disk, data, 4 * MiB)
    handle = Nbdkit(host, tgt.url(), "partition=2", options=["--filter=partition"]).connect()
    assert handle.get_size() == len(data) and handle.pread(len(data), 0) == data


def test_the_cow_filter_leaves_the_lun_alone(host, tgt):
    tgt.start()
    old, new = pattern(MiB), pattern(100, seed=1)
    fill(tgt.disk, old)
    handle = Nbdkit(host, tgt.url(), options=["--filter=cow"]).connect()
    handle.pwrite(new, 0, nbd.CMD_FLAG_FUA)
    assert handle.pread(MiB, 0) == new + old[100:] and tgt.disk.read(0, MiB) == old


def test_mutual_chap_with_nbdkits_ways_to_give_a_password(host):
    tgt = Tgt(host)
    tgt.add(size=MiB, chap=MUTUAL)
    file = host.scratch / "secret"
    file.write_text(f"{MUTUAL.secret}\n")
    ours = [tgt.start().url(), f"user={MUTUAL.user}", f"password=+{file}"]
    theirs = [f"target-user={MUTUAL.target_user}", f"target-password={MUTUAL.target_secret}"]
    server = Nbdkit(host, *ours, *theirs, options=["--verbose"])
    assert server.connect().pread(512, 0) == bytes(512)
    server.process.wait_log("export is up")
    assert MUTUAL.secret not in server.process.log

    assert "authentication" in refusal(host, tgt.url())
    assert "authentication failed" in refusal(host, *ours[:2], "password=not-the-right-one")
    assert "failed mutual CHAP" in refusal(host, *ours, theirs[0], "target-password=not-the-right-one")


def test_a_wrong_address_is_refused_before_nbdkit_forks(host, tgt):
    tgt.start()
    assert "cannot connect" in refusal(host, f"iscsi://{host.address}:{free_port()}/{TARGET}/1")
    assert "not found" in refusal(host, tgt.url(name=f"{TARGET}.typo"))
    assert "LUN" in refusal(host, tgt.url(lun=7)).split("/7: ")[1]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ([], "name a LUN"),
        (["http://example.com/disk"], "url: "),
        ([NOWHERE, NOWHERE], "given twice"),
        ([f"{NOWHERE}{digit}" for digit in range(9)], "at most 8 paths"),
        ([NOWHERE, "hodl=5s"], 'did you mean "hold"'),
        ([NOWHERE, "hold=soon"], "not a duration"),
        ([NOWHERE, "hold=1y"], "at most 30 days"),
        ([NOWHERE, "user=me"], "both user= and password="),
        ([NOWHERE, "user=me", "password="], "1 to 1024 bytes"),
        ([NOWHERE, "user=me", "password=+/no/such/file"], "/no/such/file"),
        ([NOWHERE, "target-user=it", "target-password=b"], "also needs user="),
        ([NOWHERE, "user=me", "password=a", "target-user=it", "target-password=a"], "must differ"),
    ],
)
def test_bad_parameters(host, parameters, words):
    assert words in refusal(host, *parameters)


def test_cut_connections_and_a_lost_path_are_only_a_pause(host, tgt):
    tgt.start()
    first, second = Proxy(host, tgt), Proxy(host, tgt)
    server = Nbdkit(host, tgt.url(via=first), tgt.url(via=second))
    with fio.Load(host, server.uri) as load:
        for _ in range(scaled(2, 30)):
            first.cut()
            second.cut()
            load.wait_progress()
        first.down()
        load.wait_progress()


def test_io_fails_after_hold_and_works_once_the_target_is_back(host, tgt):
    proxy = Proxy(host, tgt.start())
    server = Nbdkit(host, tgt.url(via=proxy), "hold=200ms")
    handle = server.connect()
    proxy.down()
    with pytest.raises(nbd.Error) as failure:
        handle.pread(512, 0)
    assert failure.value.errno == "EIO"
    server.process.wait_log("no path for longer than hold")
    proxy.up()

    def reads():
        try:
            return handle.pread(512, 0)
        except nbd.Error:
            return None

    wait_until(reads, "a read to succeed")


def test_held_io_does_not_keep_nbdkit_from_exiting(host, tgt):
    proxy = Proxy(host, tgt.start())
    server = Nbdkit(host, tgt.url(via=proxy), "hold=forever", options=["--verbose"])
    handle = server.connect()
    proxy.down()
    server.process.wait_log("export has no path")
    cookie = start_write(handle, pattern(512), 0)
    server.process.wait_log("pwrite count=512")
    server.process.signal(signal.SIGTERM)
    with pytest.raises(nbd.Error):
        finish(handle, cookie)
    server.stop()
    assert server.process.lines("writes may be lost")
