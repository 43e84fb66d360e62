"""A LUN whose store is an RBD image, on one gateway and a real cluster."""

import errno
import json
import resource
import struct
from datetime import UTC, datetime, timedelta

import pytest
from harness import ROOT, KiB, MiB, fio, pattern, recipes, scaled, scsi, wait_until
from harness.ceph import PERMISSIONS
from harness.conformance import Suite
from harness.daemon import BINARY, Daemon, export, finish, is_done, start_write
from harness.doctor import config, doctor, has
from harness.gateways import Gateway
from harness.machine import free_port
from harness.raw import GOOD, Raw
from harness.served import Served

import nbd

DATA = pattern(64 * KiB)


@pytest.fixture
def image(ceph):
    name = ceph.image(scaled(64 * MiB, 256 * MiB))
    yield name
    ceph.run(f"rbd snap purge {name}; rbd rm {name}", check=False)


def serve(host, store, **keys):
    return Gateway(host, store, **keys).wait_role("owner")


def client(host, gateway, *contexts):
    return Daemon(host, export("data", gateway.path())).connect("data", *contexts)


def allocated(handle, length):
    """The ranges that are no holes."""
    ranges, offset = [], 0

    def note(_context, _offset, entries, _error):
        nonlocal offset
        for size, flags in zip(entries[::2], entries[1::2], strict=True):
            ranges.extend([] if flags & 1 else [(offset, offset + size)])
            offset += size

    while offset < length:
        handle.block_status(length - offset, offset, note)
    return ranges


@pytest.mark.parametrize("scheme", ["iser+tcp", "srp+tcp", "iscsi"])
def test_fio_verifies_and_rbd_export_has_the_same_bytes(ceph, image, host, scheme):
    engine = {"engine": {"reactors": 2}}
    gateway = serve(host, ceph.store(image), schemes=[scheme], queues=2, top=engine)
    daemon = Daemon(host, export("data", gateway.path(), queues=2), top=engine)
    uri = daemon.wait_up("data")
    fio.verify(host, uri)
    host.run(f"nbdcopy '{uri}' - | cmp - {ceph.export(image, host).path}")
    assert ceph.export(image, host).allocated() > 16 * MiB


def test_conformance(ceph, host):
    whole, shared = (
        serve(host, ceph.store(ceph.image()), name=f"iqn.2026-01.test.lab:{name}") for name in ("a", "b")
    )
    suites = Suite(host, whole.url()), Suite(host, shared.url(), shared.url(), cases="ALL.MultipathIO")
    outcomes, two_paths = (suite.outcomes() for suite in suites)
    assert outcomes["failed"] == two_paths["failed"] == []
    row = f"| An RBD image | {len(outcomes['passed'])} | 0 | {len(outcomes['skipped'])} |"
    assert row in (ROOT / "docs/scsi.md").read_text() and len(two_paths["passed"]) == 4


def test_trims_and_zeroes_free_objects_and_block_status_shows_it(ceph, image, host):
    handle = client(host, serve(host, ceph.store(image)), "base:allocation")
    assert allocated(handle, 64 * MiB) == []
    handle.pwrite(pattern(12 * MiB), 4 * MiB, nbd.CMD_FLAG_FUA)
    assert allocated(handle, 64 * MiB) == [(4 * MiB, 16 * MiB)]
    handle.trim(4 * MiB + 1024, 8 * MiB - 512)
    handle.zero(4 * MiB, 32 * MiB, nbd.CMD_FLAG_NO_HOLE)
    handle.flush()
    assert allocated(handle, 64 * MiB) == [(4 * MiB, 8 * MiB), (12 * MiB, 16 * MiB), (32 * MiB, 36 * MiB)]
    expected = bytearray(pattern(12 * MiB))
    expected[4 * MiB - 512 : 8 * MiB + 512] = bytes(4 * MiB + 1024)
    assert handle.pread(12 * MiB, 4 * MiB) == expected == ceph.export(image, host).read(4 * MiB, 12 * MiB)


def test_write_same_and_compare_and_write_reach_the_image(ceph, image, host):
    peer = Raw(host, serve(host, ceph.store(image))).login()
    block, other = DATA[:512], DATA[512:1024]
    compare_and_write = struct.pack(">BxQ3xB2x", 0x89, 8193, 1)
    assert scsi.send(peer, struct.pack(">BxQI2x", 0x93, 8000, 1000), block).status == GOOD
    assert scsi.send(peer, compare_and_write, other + other).sense == (14, 0x1D00)
    assert scsi.send(peer, compare_and_write, block + other).status == GOOD
    assert ceph.export(image, host).read(7999 * 512, 1002 * 512) == bytes(
        512
    ) + block * 193 + other + block * 806 + bytes(512)


def test_it_grows_under_load_by_either_tool(ceph, host):
    image, target = ceph.image(), Served(host)
    daemon = Daemon(host, str(target))
    store = ["--rbd", image, "--rbd-conf", ceph.conf, "--rbd-user", "client.iserd"]
    daemon.command("lun", "add", target.name, 1, *store, "--size", "72MiB", "--wait", "60s")
    user = Daemon(host, export("data", target.url()))

    def size():
        return user.status()["exports"][0]["size"]

    with fio.Load(host, user.wait_up("data")) as load:
        assert size() == 72 * MiB
        ceph.rbd("resize", image, "--size", "80M")
        wait_until(lambda: size() == 80 * MiB, "the export to grow")
        daemon.command("lun", "resize", target.name, 1, "96MiB")
        wait_until(lambda: size() == 96 * MiB, "the export to grow again")
        user.connect("data").pwrite(DATA, 96 * MiB - len(DATA))
        load.wait_progress()
    assert ceph.export(image, host).read(96 * MiB - len(DATA), MiB) == DATA
    user.stop()
    daemon.command("lun", "remove", target.name, 1)
    # It would fail while a client still had the image open.
    ceph.rbd("rm", image)


def test_blocks_that_a_shrink_has_taken_fail_even_after_it_has_grown_back(ceph, image, host):
    gateway = serve(host, ceph.store(image))
    peer, lba = Raw(host, gateway).login(), 48 * MiB // 512
    assert peer.write(lba, DATA).status == GOOD
    ceph.rbd("resize", image, "--size", "32M", "--allow-shrink")
    gateway.wait_problem("has shrunk")
    ceph.rbd("resize", image, "--size", "64M")
    assert peer.complete(peer.read_command(lba, 512)).sense == scsi.READ_ERROR
    assert peer.write(0, DATA).status == GOOD


def test_a_snapshot_is_another_disk_that_every_gateway_serves_read_only(ceph, image, host):
    head = serve(host, ceph.store(image))
    writer = Raw(host, head).login()
    assert writer.write(0, DATA).status == GOOD
    ceph.rbd("snap", "create", f"{image}@then")
    assert writer.write(0, bytes(len(DATA))).status == GOOD
    gateways = [Gateway(host, ceph.store(f"{image}@then"), portal_group=group) for group in (1, 2)]
    for gateway in gateways:
        gateway.daemon.command("status", "--wait", "60s")
        reader = Raw(host, gateway).login()
        assert reader.read(0, len(DATA)) == DATA
        assert reader.write(0, DATA).sense == scsi.WRITE_PROTECTED
        assert scsi.reserve_out(reader, scsi.REGISTER, new_key=1).sense == (5, 0x2000)
    assert gateways[0].lun()["wwid"] == gateways[1].lun()["wwid"] != head.lun()["wwid"]
    ceph.rbd("snap", "rm", f"{image}@then")
    gateway.wait_problem("no such image or snapshot")
    assert reader.complete(reader.read_command(0, 512)).status != GOOD


def test_the_identity_follows_the_image_and_not_its_name(ceph, image, host):
    gateway = serve(host, ceph.store(image))
    wwid = gateway.lun()["wwid"]
    assert gateway.daemon.stop() == 0
    ceph.run(f"rbd rename {image} {image}-old; rbd create {image} --size 64M")
    both = (
        Gateway(host, ceph.store(f"{image}-old"), ceph.store(image)).wait_role("owner").wait_role("owner", 2)
    )
    assert both.lun(1)["wwid"] == wwid != both.lun(2)["wwid"]


def test_a_restart_after_a_crash_is_a_pause_and_blocklists_the_old_client(ceph, image, host):
    gateway, before = serve(host, ceph.store(image)), ceph.blocklist()
    daemon = Daemon(host, export("data", gateway.path(), quarantine="1h"))
    with fio.Load(host, daemon.wait_up("data")) as load:
        assert gateway.daemon.stop() == 0
        gateway.daemon.start()
        load.wait_progress()
        assert ceph.blocklist() == before
        gateway.daemon.kill()
        gateway.daemon.start()
        load.wait_progress()
    (address,) = ceph.blocklist() - before
    assert ceph.blocklist_ends()[address] > datetime.now(UTC) + timedelta(days=360)


@pytest.mark.parametrize("timeout", [3600, 2], ids=["briefly", "beyond Ceph's timeout"])
def test_a_paused_osd_holds_up_only_its_lun(ceph, image, host, timeout):
    gateway = serve(host, ceph.store(image, ceph.client_conf(rados_osd_op_timeout=timeout)))
    gateway.add(lun=2)
    gateway.reload()
    daemon = Daemon(host, export("image", gateway.path()), export("file", gateway.path(2)))
    handle = daemon.connect("image")
    with fio.Load(host, daemon.uri("image"), "--offset=16M", "--bs=64k") as load:
        with ceph.paused():
            write = start_write(handle, DATA, 0)
            gateway.wait_problem("Ceph has not answered")
            fio.verify(host, daemon.wait_up("file"), size=8 * MiB)
            assert not is_done(handle, write) and gateway.lun(2)["healthy"]
        finish(handle, write, 90)
        load.wait_progress()
    assert ceph.export(image, host).read(0, len(DATA)) == DATA
    assert not daemon.lines("path is down|export file: ")
    gateway.wait_role("owner")


def test_the_daemon_stops_while_its_cluster_is_away(ceph, image, host):
    gateway = serve(host, ceph.store(image, ceph.client_conf(rados_osd_op_timeout=3600)))
    with ceph.paused():
        assert gateway.daemon.stop() == 0


def test_a_full_pool_refuses_only_what_needs_room(ceph, image, host):
    gateway = serve(host, ceph.store(image))
    handle = client(host, gateway)
    handle.pwrite(pattern(8 * MiB), 0)
    before = ceph.blocklist()
    with ceph.full():
        with pytest.raises(nbd.Error) as failure:
            handle.pwrite(DATA, 32 * MiB, nbd.CMD_FLAG_FUA)
        assert failure.value.errnum == errno.ENOSPC and gateway.lun()["problems"][-1]["cause"] == "store_full"
        assert has(doctor(host, gateway.daemon.config)["problem"], f"{image}: its pool is full")
        handle.trim(4 * MiB, 4 * MiB)
        # The lock still moves.
        assert gateway.daemon.stop() == 0
        gateway.daemon.start()
        assert handle.pread(8 * MiB, 0) == pattern(8 * MiB)[: 4 * MiB] + bytes(4 * MiB)
    # Another part of the write that failed might have timed out.
    assert ceph.blocklist() - before
    wait_until(lambda: is_written(handle, 32 * MiB), "a write to succeed")
    handle.flush()


def is_written(handle, offset):
    try:
        handle.pwrite(DATA, offset)
    except nbd.Error:
        return False
    return True


def test_images_for_which_no_threads_are_left_wait_and_the_others_are_served(ceph, host):
    gateway = serve(host, ceph.store(ceph.image()))
    pid = gateway.daemon.process.pid
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NPROC)
    resource.prlimit(pid, resource.RLIMIT_NPROC, (40, hard))
    gateway.luns[2] = {"rbd": ceph.store(ceph.image())}
    gateway.reload()
    gateway.wait_problem("too few threads are left", 2)
    assert gateway.role(1) == "owner"
    resource.prlimit(pid, resource.RLIMIT_NPROC, (soft, hard))
    gateway.wait_role("owner", 2)


def test_each_fault_has_its_cause_in_status_and_doctor_and_mends(ceph, host):
    images = [ceph.image() for _ in range(6)]
    wrong_key, away = ceph.folder / host.unique("keyring"), ceph.client_conf(port=free_port())
    ceph.run(f"""
        ceph-authtool -C {wrong_key} -g -n client.iserd
        rbd config image set {images[3]} rbd_cache true
        rbd feature disable {images[4]} fast-diff object-map exclusive-lock""")
    missing_conf = ceph.folder / host.unique("missing")
    stores = {
        "within reach": ceph.store(images[0]),
        "no such image": ceph.store(f"{images[0]}-later"),
        "refuses the user or its key": ceph.store(images[1], ceph.client_conf(wrong_key)),
        "Ceph has not answered": ceph.store(images[2], away),
        "overrides rbd_cache": ceph.store(images[3]),
        "no exclusive lock": ceph.store(images[4]),
        "cannot read Ceph's config file": ceph.store(images[5], missing_conf),
    }
    gateway = Gateway(host, *stores.values()).wait_role("owner")
    found = doctor(host, config(host, gateway))
    assert has(found["ok"], f"{images[0]} is within reach")
    for lun, (cause, store) in list(enumerate(stores.items(), 1))[1:]:
        gateway.wait_problem(cause, lun)
        assert has(found["problem"], f"{store['image']}: .*{cause}")
    assert Raw(host, gateway).login().luns() == [1]
    secrets = [path.read_text().split("key = ")[1].split()[0] for path in (wrong_key, ceph.keyring)]
    assert not any(it in gateway.daemon.log + json.dumps(found) for it in secrets)

    ceph.run(f"""
        rbd create {images[0]}-later --size 64M
        cp {ceph.keyring} {wrong_key}
        rbd config image remove {images[3]} rbd_cache
        rbd feature enable {images[4]} exclusive-lock
        cp {ceph.conf} {missing_conf}""")
    for lun in (2, 3, 5, 6, 7):
        gateway.wait_role("owner", lun)


def test_doctor_finds_a_user_that_could_not_fence(ceph, image, host):
    keyring, target, before = ceph.folder / host.unique("keyring"), Served(host), ceph.blocklist()
    ceph.run(f"ceph auth get-or-create client.meek mon 'allow r' osd 'profile rbd' >{keyring}")
    target.luns[1] = {"rbd": ceph.store(image, ceph.client_conf(keyring)) | {"user": "meek"}}
    assert has(doctor(host, config(host, target))["problem"], "may not blocklist")
    target.luns[1] = {"rbd": ceph.store(image)}
    assert not doctor(host, config(host, target))["problem"] and ceph.blocklist() == before


def test_it_leaves_an_image_to_another_client_that_has_locked_it(ceph, image, host):
    before = ceph.blocklist()
    script = f"exec rbd -c {ceph.admin_conf} bench {image} --io-type write --io-threads 1 --io-total 1T"
    other = host.spawn(script, name="rbd")
    wait_until(lambda: "auto " in ceph.rbd("lock", "ls", image).out, "the lock to be taken")
    gateway = Gateway(host, ceph.store(image))
    gateway.wait_problem("has locked the image")
    assert other.running and ceph.blocklist() == before
    other.signal(2)
    gateway.wait_role("owner")


def test_without_cephs_libraries_only_an_rbd_lun_is_down(host):
    assert "librbd" not in host.run(["ldd", BINARY]).out
    hide = 'for file in /usr/lib/*/librbd.so.1.*; do mount --bind /dev/null "$file"; done; exec "$@"'
    without = ["unshare", "--mount", "bash", "-ec", hide, "-"]
    assert "verified" in host.run([*without, BINARY, "demo", "--once"]).out
    target = Served(host)
    target.add()
    target.luns[2] = {"rbd": {"image": "disks/any"}}
    first, second = Daemon(host, str(target), prefix=without).status()["targets"][0]["luns"]
    assert first["healthy"] and "librbd1" in second["last_error"]
    assert has(doctor(host, config(host, target), without)["problem"], "librbd1")


def test_a_lun_comes_up_once_the_monitors_answer(ceph, image, host):
    with ceph.paused(ceph.monitor):
        gateway = Gateway(host, ceph.store(image))
        gateway.wait_problem("Ceph has not answered")
    gateway.wait_role("owner")


def test_the_manuals_commands_make_a_user_that_can_serve(ceph, host):
    script, _, add = recipes.blocks(
        "Two gateways", {"client.iserd ": "client.manual ", "100G": "64M"}, "ceph.md"
    )
    ceph.run(f"{script}\nrbd create disks/vm2 --size 64M")
    target = Served(host, name="iqn.2026-01.com.example:store")
    daemon = Daemon(host, str(target))
    conf = ceph.client_conf(ceph.folder / "ceph.client.iserd.keyring")
    recipes.run(daemon, add.replace("--rbd-user iserd", f"--rbd-user manual --rbd-conf {conf}"))
    assert Raw(host, target).login(target.name, luns=[2]).write(0, DATA, lun=2).status == GOOD
    assert all(f"{service} '{text}'" in script for service, text in PERMISSIONS.items())
