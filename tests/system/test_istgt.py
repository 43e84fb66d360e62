"""The initiator against istgt, which takes a second for each new connection."""

import dataclasses

import pytest
from harness import TARGET, MiB, fio, pattern, scaled
from harness.daemon import MUTUAL, ONE_WAY, Daemon, discover, export, table
from harness.istgt import Istgt

SIZE = scaled(16 * MiB, 256 * MiB)


@pytest.fixture
def istgt(host):
    return Istgt(host)


def serve(istgt, **keys):
    return Daemon(istgt.machine, export("data", istgt.url(lun=0), **keys))


@pytest.mark.parametrize("chap", [None, ONE_WAY, MUTUAL], ids=["open", "one-way", "mutual"])
def test_verifying_fio(host, istgt, chap):
    disk = istgt.add(lun=0, chap=chap)
    daemon = serve(istgt.start(), chap=chap)
    fio.verify(host, daemon.wait_up("data"), backing=disk, size=SIZE)
    handle = daemon.connect("data")
    handle.zero(2 * MiB, MiB)
    handle.flush()
    assert disk.read(MiB, 2 * MiB) == bytes(2 * MiB)
    assert not daemon.lines("path is down")


def test_verifying_fio_with_digests_and_large_blocks(host, istgt):
    disk = istgt.add(lun=0, block_size=4096, parameters={"UseDigest": "Header Data"})
    daemon = serve(istgt.start(), header_digest=True, data_digest=True)
    fio.verify(host, daemon.wait_up("data"), backing=disk, size=SIZE)
    assert not daemon.lines("path is down")


@pytest.mark.parametrize("chap", scaled([MUTUAL], [None, MUTUAL]))
def test_discovery(host, istgt, chap):
    places = [(TARGET, 0), (TARGET, 1)]
    disks = {(name, lun): istgt.add(name, lun, chap=chap) for name, lun in places}
    istgt.discovery_chap = chap
    found = discover(host, istgt.start().portal(), chap)
    assert [(target["name"], lun["lun"]) for target in found for lun in target["luns"]] == places
    daemon = Daemon(host, table("[[discover]]", portal=istgt.portal(), chap=chap, discovery_chap=chap))
    for seed, ((name, lun), disk) in enumerate(disks.items()):
        daemon.connect(f"{name}/{lun}").pwrite(pattern(512, seed), 0)
        assert disk.read(0, 512) == pattern(512, seed)


def test_refusals_name_their_cause(istgt):
    istgt.add(lun=0, chap=ONE_WAY, parameters={"UseDigest": "Data"})
    istgt.start()
    causes = {
        "requires CHAP": None,
        "CHAP authentication failed": dataclasses.replace(ONE_WAY, secret="not-the-secret-333"),
        "insists on a data digest": ONE_WAY,
    }
    daemons = {cause: serve(istgt, chap=chap) for cause, chap in causes.items()}
    for cause, daemon in daemons.items():
        assert cause in daemon.wait_log("path is down")
