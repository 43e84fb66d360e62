"""Two gateways of one RBD image: ownership, failover, fences and reservations."""

import json
import struct

import pytest
from harness import TARGET, KiB, MiB, fio, kernel, scsi, wait_until
from harness.ceph import POOL
from harness.daemon import Daemon, discover, export, finish, is_done, start_write
from harness.gateways import Gateway, log_in_with_multipath, pair
from harness.multipath import wait_for_paths
from harness.proxy import Proxy
from harness.raw import GOOD, TEST_UNIT_READY, Raw
from harness.srp import GUID

import nbd

OLD, NEW = b"old!" * KiB, b"new!" * KiB
STANDBY, ACTIVATION_FAILED = (2, 0x040B), (4, 0x670A)
HOSTS = [f"iqn.2026-01.test.lab:host{number}" for number in (1, 2)]
PREEMPT_AND_ABORT, REGISTRANTS_ONLY = 5, 5
BUSY = 8


@pytest.fixture
def image(ceph):
    return ceph.image()


def settled(command):
    """The outcome of `command()`, once it is neither a unit attention nor BUSY."""

    def final():
        outcome = command()
        return outcome.status != BUSY and (outcome.sense or (0,))[0] != 6 and outcome

    return wait_until(final, "a final answer")


def readiness(peer, lun=1):
    """The sense of TEST UNIT READY, if any."""
    return settled(lambda: peer.run(TEST_UNIT_READY, lun=lun)).sense


def claim(peer, group, lun=1):
    """SET TARGET PORT GROUPS."""
    cdb, groups = struct.pack(">BB4xIxx", 0xA4, 0x0A, 8), struct.pack(">6xH", group)
    return settled(lambda: scsi.send(peer, cdb, groups, lun))


def group_states(peer, lun=1):
    data = settled(lambda: peer.run(struct.pack(">BB4xIxx", 0xA3, 0x0A, 255), 255, lun)).data
    return {group: state for state, group in struct.iter_unpack(">BxH12x", data[4:])}


def reserve_out(peer, *arguments, **keys):
    return settled(lambda: scsi.reserve_out(peer, *arguments, **keys)).status


def write(peer, data, lun=1):
    return settled(lambda: peer.write(0, data, lun))


def connect(host, *paths, **keys):
    """A daemon whose first path is active, and whose second is on standby. Only a fence frees its blocks."""
    daemon = Daemon(host, export("data", *paths, quarantine="1h"), **keys)
    wait_paths(daemon, "active", "standby")
    return daemon


def wait_paths(daemon, *states):
    def found():
        return tuple(path["state"] for each in daemon.status()["exports"] for path in each["paths"])

    wait_until(lambda: found() == states, f"the paths to be {states}", 60)


def test_they_show_one_disk_and_each_lun_has_its_own_owner(ceph, image, host):
    first, second = gateways = pair(host, ceph.store(image), ceph.store(ceph.image()))
    before, (one, two) = ceph.blocklist(), (each.login() for each in gateways)
    assert [one.settled["TargetPortalGroupTag"], two.settled["TargetPortalGroupTag"]] == ["1", "2"]
    assert scsi.naa(one) == scsi.naa(two) and scsi.serial(one) == scsi.serial(two) != scsi.serial(two, 2)
    assert scsi.vital_page(one, 0x83) != scsi.vital_page(two, 0x83)
    assert group_states(one) == group_states(two) == {1: 0, 2: 2}
    assert write(two, OLD).sense == readiness(two) == STANDBY and scsi.capacity(two) == 64 * MiB
    assert write(one, OLD, lun=2).status == GOOD

    assert claim(two, 2, lun=2).status == GOOD
    assert readiness(two, lun=2) is None and two.read(0, len(OLD), lun=2) == OLD
    assert readiness(one, lun=2) == STANDBY and readiness(one) is None
    second.wait_role("owner", 2).wait_role("standby", 1)
    first.wait_role("standby", 2).wait_role("owner", 1)
    assert "standby for portal group 2" in first.daemon.command("status").out
    assert ceph.blocklist() == before


def test_discovery_on_either_lists_both_and_gives_one_export(ceph, image, host):
    gateways = pair(host, ceph.store(image))
    for gateway in gateways:
        gateway.keys["advertise"] = [f"{each.authority},{group}" for group, each in enumerate(gateways, 1)]
        gateway.reload()
        peer = Raw(host, gateway).login(target=None)
        request = peer.request(0x04, data=b"SendTargets=All\0")
        listed = [f"TargetAddress={each}" for each in gateway.keys["advertise"]]
        assert peer.ask(request).data.decode().split("\0")[1:3] == listed
        assert len(discover(host, gateway.portal())) == 1
    daemon = Daemon(host, f'[[discover]]\nportal = "{gateways[1].portal()}"\n')
    daemon.command("status", "--wait", "60s")
    wait_until(lambda: [len(paths) for paths in daemon.paths().values()] == [2], "one export with two paths")
    wait_until(daemon.is_healthy, "the standby path to count as healthy")


def test_disabling_the_active_path_moves_the_lun_with_no_error(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    daemon, before = connect(host, first.path(), second.path()), ceph.blocklist()
    with fio.Load(host, daemon.uri("data")) as load:
        daemon.command("path", "disable", first.path())
        load.wait_progress()
        daemon.command("path", "enable", first.path())
        wait_paths(daemon, "standby", "active")
    assert second.role() == "owner" and ceph.blocklist() == before


@pytest.mark.parametrize(
    ("scheme", "fault"),
    [
        ("iser+tcp", "killed"),
        ("srp+tcp", "killed"),
        ("iscsi", "frozen"),
        *(
            pytest.param(*each, marks=pytest.mark.soak)
            for each in [("iscsi", "killed"), ("iser+tcp", "frozen"), ("srp+tcp", "frozen")]
        ),
    ],
)
def test_the_standby_takes_over_under_load_and_no_old_write_lands(ceph, image, host, scheme, fault):
    first, second = pair(host, ceph.store(image), schemes=[scheme])
    proxy, before = Proxy(host, first), ceph.blocklist()
    daemon = connect(host, first.path(via=proxy), second.path())
    handle = daemon.connect("data")
    handle.pwrite(NEW, 0)
    with fio.Load(host, daemon.uri("data"), "--offset=16M", "--bs=4k") as load:
        with first.frozen():
            overwrite_after_failover(first, handle, proxy, fault == "killed")
            load.wait_progress()
        if fault == "killed":
            first.daemon.start()
        first.wait_role("standby")
        load.wait_progress()
        assert ceph.export(image, host).read(0, len(NEW)) == NEW
        assert len(ceph.blocklist() - before) == 1 and daemon.lines("is fenced")
        # And back, to a session that was there while the gateway stood by.
        wait_paths(daemon, "standby", "active")
        assert second.daemon.stop() == 0
        load.wait_progress()
    assert handle.pread(len(NEW), 0) == NEW


def overwrite_after_failover(owner, handle, proxy, kill=False):
    """The frozen owner gets OLD for block 0, and is not told that the session ends. NEW goes elsewhere."""
    link = proxy.links[-1]
    link.hold()
    waiting = start_write(handle, OLD, 0)
    # RDMA may cut the data into frames, or have the target fetch it.
    wait_until(lambda: not is_done(handle, waiting) and link.held, "the write to leave")
    if kill:
        owner.daemon.kill()
    finish(handle, waiting, 90)
    handle.pwrite(NEW, 0)
    link.release()


@pytest.mark.soak
def test_without_the_blocklist_that_old_write_would_land(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    proxy, before = Proxy(host, first), ceph.blocklist()
    handle = connect(host, first.path(via=proxy), second.path()).connect("data")
    handle.pwrite(NEW, 0)
    with first.frozen():
        overwrite_after_failover(first, handle, proxy)
        (address,) = ceph.blocklist() - before
        ceph.command("osd", "blocklist", "rm", address)
        # The OSD has that map once it has served a client that has it.
        assert ceph.export(image, host).read(0, len(NEW)) == NEW
    first.wait_role("standby")
    assert ceph.export(image, host).read(0, len(OLD)) == OLD


def test_a_thawed_owner_does_not_answer_from_its_old_object_map(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    stale = Raw(host, first).login()
    assert stale.read(0, len(NEW)) == bytes(len(NEW))
    with first.frozen():
        assert write(second.wait_role("owner").login(), NEW).status == GOOD
        stale.send(read := stale.read_command(0, len(NEW)))
    assert stale.finish()[read.tag].status != GOOD


def test_a_gateway_that_dies_between_the_lock_and_the_record_is_replaced_at_once(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    name = "iserd." + json.loads(ceph.rbd("info", image, "--format=json").out)["id"]
    with first.frozen(), second.frozen():
        record = json.loads(ceph.run(f"rados -p {POOL} getomapval {name} record /dev/stdout 2>/dev/null").out)
        ceph.run(f"rados -p {POOL} setomapval {name} record '{json.dumps(record | {'owner': None})}'")
        first.daemon.kill()
    second.wait_role("owner")
    assert not second.daemon.lines("has locked the image")


@pytest.mark.parametrize("scheme", ["iscsi", "srp+tcp"])
def test_a_write_that_arrives_after_the_lun_has_come_back_is_refused(ceph, image, host, scheme):
    first, second = pair(host, ceph.store(image), schemes=[scheme])
    proxy = Proxy(host, first)
    daemon = connect(host, first.path(via=proxy), second.path())
    handle, link = daemon.connect("data"), proxy.links[-1]
    link.hold()
    # Several, since the first few would only meet unit attentions.
    writes = [start_write(handle, OLD, at * len(OLD)) for at in range(8)]
    wait_until(
        lambda: not is_done(handle, writes[0]) and link.held.count(b"old!") > 7.5 * KiB, "the writes to leave"
    )
    proxy.refuse()
    link.cut_client()
    for each in writes:
        finish(handle, each, 90)
    handle.pwrite(NEW * 8, 0)
    assert second.daemon.stop() == 0
    first.wait_role("owner")
    link.release()
    assert link.server_done.wait(60)
    proxy.up()
    assert handle.pread(8 * len(NEW), 0) == NEW * 8


def test_after_its_own_crash_a_host_fences_a_dead_gateway_through_the_new_owner(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    daemon = connect(host, first.path(), second.path())
    daemon.connect("data").pwrite(OLD, 0)
    daemon.kill()
    first.daemon.kill()
    daemon.start()
    handle = daemon.connect("data")
    finish(handle, start_write(handle, NEW, 0), 90)
    assert daemon.lines(f"{first.authority}.* is fenced")


def test_an_owner_that_is_cut_off_from_ceph_gives_its_commands_back(ceph, image, host):
    conf = ceph.client_conf(rados_osd_op_timeout=4)
    first, second = pair(host, ceph.store(image, conf))
    daemon = connect(host, first.path(), second.path())
    with fio.Load(host, daemon.uri("data")) as load:
        with ceph.paused():
            for gateway in (first, second):
                gateway.wait_problem("not answered")
            daemon.wait_log("its ALUA state is unavailable")
        load.wait_progress()
    wait_until(lambda: {first.role(), second.role()} == {"owner", "standby"}, "the gateways to settle", 60)
    assert not daemon.lines("path is down")


def test_gateways_that_cannot_reach_the_data_try_once_each_and_then_wait(ceph, host):
    pool = host.unique("data")
    ceph.run(f"ceph osd pool create {pool} 1; rbd pool init {pool}")
    conf = ceph.client_conf(ceph.folder / "keyring", rados_osd_op_timeout=4)
    gateways = pair(host, ceph.store(ceph.image(64 * MiB, "--data-pool", pool), conf) | {"user": "admin"})
    handle = connect(host, *(each.path() for each in gateways)).connect("data")
    # With too few copies, the pool serves nothing.
    ceph.run(f"ceph osd pool set {pool} size 2; ceph osd pool set {pool} min_size 2")
    wait_until(
        lambda: ceph.run(f"timeout 1 rados -p {pool} stat rbd_info", check=False).status == 124,
        "the pool to stop",
    )
    before, waiting = ceph.blocklist(), start_write(handle, NEW, 0)
    gateways[1].daemon.wait_log("is its owner", timeout=60)
    gateways[1].wait_problem("not answered")
    # Each reconnects several times meanwhile.
    assert not any(is_done(handle, waiting) for _ in range(600))
    assert len(ceph.blocklist() - before) == 1
    ceph.command("osd", "pool", "set", pool, "min_size", 1)
    finish(handle, waiting, 90)


def test_two_hosts_cannot_pass_the_lun_to_and_fro(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    one, two = first.login(name=HOSTS[0]), second.login(name=HOSTS[1])
    assert claim(two, 2).status == GOOD
    for _ in range(3):
        assert claim(one, 1).sense == ACTIVATION_FAILED
    assert write(two, NEW).status == GOOD and len(first.daemon.lines("its owner keeps it")) == 1
    # The host that has moved it may move it back, unless another has it under RESERVE.
    same, other = first.login(name=HOSTS[1]), second.login(name=HOSTS[0])
    assert settled(lambda: other.run(b"\x16" + bytes(5))).status == GOOD
    assert claim(same, 1).sense == ACTIVATION_FAILED
    assert other.run(b"\x17" + bytes(5)).status == GOOD
    assert claim(same, 1).status == GOOD


def test_gateways_whose_configs_clash_stay_out(ceph, image, host):
    owner = Gateway(host, ceph.store(image)).wait_role("owner")
    other = Gateway(host, ceph.store(image))
    other.wait_problem("has portal_group = 1 too")
    other.keys["portal_group"], other.luns[1]["block_size"] = 2, 4096
    other.reload()
    other.wait_problem("another WWID or block size")
    assert owner.daemon.stop() == 0
    wait_until(lambda: not other.lun()["gateway"]["owner"], "the owner to be missed")
    assert claim(other.login(), 2).sense == ACTIVATION_FAILED
    owner.daemon.start()
    del other.luns[1]["block_size"]
    other.reload()
    other.wait_role("standby")
    assert owner.role() == "owner" and len(owner.daemon.lines("is its owner")) == 1


def test_reservations_hold_on_every_gateway_and_after_a_failover(ceph, image, host):
    first, second = gateways = pair(host, ceph.store(image))
    (holder, spare), (outsider, other) = ([each.login(name=name) for each in gateways] for name in HOSTS)
    # One initiator port is another nexus on each gateway.
    assert (
        reserve_out(holder, scsi.REGISTER, new_key=1) == reserve_out(spare, scsi.REGISTER, new_key=1) == GOOD
    )
    assert reserve_out(spare, scsi.RESERVE, 1, kind=REGISTRANTS_ONLY) == GOOD
    assert write(holder, OLD).status == GOOD and write(outsider, NEW).status == scsi.CONFLICT
    assert claim(other, 2).status == scsi.CONFLICT
    # A host is fenced through the standby.
    assert reserve_out(outsider, scsi.REGISTER, new_key=2) == write(outsider, OLD).status == GOOD
    assert reserve_out(spare, PREEMPT_AND_ABORT, 1, 2, REGISTRANTS_ONLY) == GOOD
    assert outsider.write(0, NEW).sense == (6, 0x2A05) and write(outsider, NEW).status == scsi.CONFLICT

    first.daemon.kill()
    second.wait_role("owner")
    assert write(other, NEW).status == scsi.CONFLICT and write(spare, OLD).status == GOOD
    assert scsi.registered_keys(spare) == [1, 1]
    second.daemon.kill()
    first.daemon.start()
    assert write(first.wait_role("owner").login(name=HOSTS[1]), NEW).status == scsi.CONFLICT
    assert ceph.export(image, host).read(0, len(OLD)) == OLD


def test_a_preemption_is_answered_only_once_a_frozen_owner_cannot_write(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    victim, survivor = first.login(name=HOSTS[0]), second.login(name=HOSTS[1])
    assert (
        reserve_out(victim, scsi.REGISTER, new_key=1)
        == reserve_out(survivor, scsi.REGISTER, new_key=2)
        == GOOD
    )
    assert reserve_out(victim, scsi.RESERVE, 1, kind=REGISTRANTS_ONLY) == write(victim, NEW).status == GOOD
    before = ceph.blocklist()
    with first.frozen():
        victim.send(late := victim.write_command(0, len(OLD), OLD))
        assert reserve_out(survivor, PREEMPT_AND_ABORT, 2, 1, REGISTRANTS_ONLY) == GOOD
        assert ceph.blocklist() - before
    assert victim.finish()[late.tag].status != GOOD
    assert ceph.export(image, host).read(0, len(NEW)) == NEW


def test_iserds_initiator_keeps_its_reservation_through_a_failover(ceph, image, host):
    first, second = pair(host, ceph.store(image))
    holder, outsider = (
        connect(host, first.path(), second.path(), initiator={"name": name}) for name in HOSTS
    )
    holder.command("reservation", "register", "data", "1")
    holder.command("reservation", "reserve", "data", "--type", "write-exclusive")
    with fio.Load(host, holder.uri("data")) as load:
        first.daemon.kill()
        load.wait_progress()
        with pytest.raises(nbd.Error, match="not permitted"):
            outsider.connect("data").pwrite(NEW, 32 * MiB)


def test_linux_with_dm_multipath(ceph, image, host, guest):
    first, second = pair(host, ceph.store(image), address=guest.host_address)
    proxy = Proxy(host, first, guest.host_address)
    device = log_in_with_multipath(guest, [proxy, second])

    def writing(data):
        (source := guest.shared / guest.unique("block")).write_bytes(data)
        return ["dd", f"if={source}", f"of={device}", "bs=4k", "oflag=direct"]

    guest.run(writing(NEW))
    with fio.Load(guest, device, "--offset=16M", "--bs=4k", size=MiB, depth=8) as load:
        with first.frozen():
            link = proxy.links[-1]
            link.hold()
            guest.run(writing(OLD))
            guest.run(writing(NEW))
            assert OLD in link.held
            link.release()
            load.wait_progress()
        first.wait_role("standby")
        assert ceph.export(image, host).read(0, len(NEW)) == NEW
        wait_for_paths(guest, 2)
        second.daemon.kill()
        load.wait_progress()


@pytest.mark.parametrize("scheme", ["srp+tcp", pytest.param("iser+tcp", marks=pytest.mark.soak)])
def test_linux_moves_the_lun_and_uses_a_session_from_before_the_move(ceph, image, host, guest, scheme):
    guest.rdma("siw")
    guest.run("modprobe scsi_dh_alua")
    _, second = pair(host, ceph.store(image), schemes=[scheme], address=guest.host_address)
    if scheme == "srp+tcp":
        device = kernel.srp_login(guest, second.authority, GUID, options=",ch_count=1")
    else:
        device = kernel.OpenIscsi(guest, "iser").login(second.authority, TARGET)
    (source := guest.shared / "block").write_bytes(NEW)
    guest.run(f"""
        sg_stpg --active --tp=2 {device}
        until sg_turs {device}; do sleep 0.1; done
        cd /sys/block/{device.removeprefix("/dev/")}/device
        until grep -q active/optimized access_state; do sleep 0.1; done
        dd if={source} of={device} bs=4k oflag=direct""")
    assert ceph.export(image, host).read(0, len(NEW)) == NEW
    assert len(second.daemon.lines("logged in")) == 1
