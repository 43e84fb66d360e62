"""`wwid`, `vendor` and `product`: a LUN in the place of one of LIO or tgt."""

import re
import shutil
import tomllib

import pytest
from harness import INITIATOR, SOAK, TARGET, MiB, fio, pattern, recipes, scsi, wait_until
from harness.daemon import Daemon, discover, export
from harness.kernel import OpenIscsi, mount_new_ext4
from harness.lio import Lio
from harness.machine import authority
from harness.multipath import multipath_tools, prepare_targetcli, start_multipathd, wait_for_paths
from harness.raw import BLOCK, GOOD, Raw
from harness.served import Served

WWID = "36001405a1b2c3d4e5f60718293a4b5c6"
SERIAL = "a1b2c3d4-e5f6-0718-293a-4b5c6d7e8f90"
# A busy machine can take longer for the move than the default for LIO waits.
MULTIPATH_CONF = "defaults {\n find_multipaths no\n}\noverrides {\n no_path_retry queue\n}"


def designators(peer):
    """Those of the LUN itself, each as its type and its value."""
    page, found = scsi.vital_page(peer, 0x83), set()
    while page:
        if not page[1] & 0x30:
            found.add((page[1] & 0xF, page[4 : 4 + page[3]]))
        page = page[4 + page[3] :]
    return found


def names(peer):
    """The vendor, the product and the serial number."""
    standard = scsi.ask(peer, bytes([0x12, 0, 0, 0, 36, 0]))
    return standard[8:16], standard[16:32].replace(b"\0", b" "), scsi.serial(peer).strip(" \0")


@pytest.mark.parametrize("has_defaults", [True, False])
def test_a_lun_takes_the_place_of_tgts_under_load(host, tgt, has_defaults):
    tgt.default_identities = has_defaults
    peer = Raw(host, tgt.start()).login()
    before, named = designators(peer), names(peer)
    daemon = Daemon(host, export("data", tgt.url(), quarantine="1s"))
    with fio.Load(host, daemon.wait_up("data")) as load:
        identity = daemon.status()["exports"][0]["identity"]
        (naa,) = (value for _, value in before if len(value) == 16)
        served = Served(host, port=tgt.port)
        wwid = f"3{naa.hex()}" if has_defaults else identity
        served.luns[1] = {"path": tgt.disk.path, "wwid": wwid, "vendor": "IET", "product": "VIRTUAL-DISK"}
        tgt.stop()
        target = Daemon(host, str(served))
        load.wait_progress()
    assert daemon.status()["exports"][0]["identity"] == identity
    assert target.status()["targets"][0]["luns"][0]["wwid"] == f"3{naa.hex()}"
    peer = Raw(host, served).login()
    # Only the short NAA differs, which no host goes by.
    assert {len(value) for _, value in before ^ designators(peer)} == {8}
    assert names(peer) == named
    daemon.stop()


def test_a_copy_names_luns_by_designators_of_either_length(host):
    served = Served(host)
    served.add(1, MiB, wwid=SERIAL).path.write_bytes(pattern(BLOCK))
    served.add(2, MiB, wwid=WWID[:-1] + "7")
    third = served.add(3, MiB)
    Daemon(host, str(served))
    peer = Raw(host, served).login(luns=(1, 2, 3))
    first, second = scsi.naa(peer, 1), scsi.naa(peer, 2)
    assert (f"3{first.hex()}", scsi.serial(peer)) == (WWID, SERIAL)
    assert scsi.copy(peer, first, second, 1).status == GOOD
    assert scsi.copy(peer, second, scsi.naa(peer, 3), 1).status == GOOD
    assert third.read(0, BLOCK) == pattern(BLOCK)
    assert scsi.copy(peer, first[:8], second, 1).sense == scsi.COPY_UNREACHABLE

    suite = ["iscsi-test-cu", "--dataloss", "--fail", "-i", INITIATOR, "-t", "SCSI.ExtendedCopy.Simple"]
    assert "SKIPPED" not in host.run([*suite, served.url()]).out.partition("Suite:")[2]


def test_a_generated_wwid_goes_to_another_store_only_once_its_lun_has_gone(bench):
    bench.restart()
    wwid, served, daemon = bench.lun()["wwid"], bench.target, bench.daemon
    serial = scsi.serial(bench.login())
    (listed,) = discover(bench.host, served.portal())
    assert listed["luns"][0]["identity"] == f"naa.{wwid[1:]}"

    for keys in ({"serial": serial}, {"wwid": wwid}):
        copy = served.add(2, MiB, **keys)
        refusal = daemon.reload(str(served), check=False)
        assert refusal.status == 1 and f"WWID {wwid}, which belongs to {TARGET} LUN 1" in refusal.log
    # Also while the owner's store is away.
    daemon.stop()
    shutil.move(bench.path, copy.path)
    refusal = daemon.command("run", check=False)
    assert refusal.status == 1 and f"belongs to {TARGET} LUN 1" in refusal.log

    del served.luns[1]
    daemon.configure(str(served))
    daemon.start()
    assert bench.lun()["wwid"] == wwid


def test_a_store_that_returns_waits_for_its_wwid(bench):
    """Its record names another store meanwhile, so the config's check cannot know."""
    bench.restart()
    wwid, served, daemon = bench.lun()["wwid"], bench.target, bench.daemon
    away = bench.path.rename(bench.path.with_suffix(".away"))
    bench.path.touch()
    daemon.reload(str(served))
    served.add(2, MiB, wwid=wwid)
    daemon.reload(str(served))
    away.rename(bench.path)
    daemon.reload(str(served))
    assert f"belongs to {TARGET} LUN 2" in bench.lun(0)["last_error"] and bench.lun(1)["wwid"] == wwid
    del served.luns[2]
    daemon.reload(str(served))
    wait_until(lambda: bench.lun()["wwid"] == wwid, "the store to be served")


@pytest.mark.parametrize("is_its_own", [True, False])
def test_reservations_stay_with_the_wwid(bench, is_its_own):
    if not is_its_own:
        bench.luns[1]["wwid"] = WWID
    scsi.reserve(bench.restart(), 7)
    if is_its_own:
        bench.luns[1]["wwid"] = bench.lun()["wwid"]
    else:
        bench.luns[1]["path"] = shutil.copy(bench.path, bench.path.with_suffix(".copy"))
    assert scsi.registered_keys(bench.restart()) == [7]


class TargetcliLio(Lio):
    """A backstore with `write_back=false`, and with the names that targetcli gives."""

    def _control(self, disk):
        return f"fd_dev_name={disk.path},fd_dev_size={disk.size}"

    def _add_backstore(self, setup, disk):
        super()._add_backstore(setup, disk)
        setup.put(f"{self._backstore(disk)}/wwn/vpd_unit_serial", SERIAL)
        setup.put(f"{self._backstore(disk)}/attrib/emulate_model_alias", 1)


def test_a_mounted_file_system_moves_from_lio(guest):
    lio = TargetcliLio(guest, "iscsi")
    lio.addresses = guest.addresses
    disk = lio.add(size=64 * MiB)
    lio.start()
    portals = [authority(*portal) for portal in lio.portals(TARGET)]
    daemon = Daemon(guest)
    initiator = OpenIscsi(guest, "tcp")
    tools = multipath_tools()
    start_multipathd(guest, tools, MULTIPATH_CONF)
    if SOAK:
        prepare_targetcli(guest, tools)
        guest.run("targetcli ls", timeout=300)
    path, _ = (initiator.login(portal, TARGET).removeprefix("/dev/") for portal in portals)
    wait_for_paths(guest, 2)
    folder = mount_new_ext4(guest, "/dev/" + guest.run(f"ls /sys/block/{path}/holders").out.strip())
    (guest.shared / "before").write_bytes(pattern(MiB))
    guest.run(f"cp {guest.shared}/before {folder}")

    examples = {
        "sdb": path,
        "iqn.2026-01.com.example:store": TARGET,
        "iqn.2026-01.com.example:host1": INITIATOR,
        "192.0.2.1:3260": portals[0],
        "198.51.100.1:3260": portals[1],
        "/srv/data.img": disk.path,
        '"data"': f'"{disk.path.name}"',
        "delete data": f"delete {disk.path.name}",
    }
    look, config, move = recipes.blocks("Move a LUN from LIO", examples)
    seen = guest.run(look).out
    (lun,) = tomllib.loads(config)["target"][0]["lun"]
    shown = dict(re.findall(r"(\w+)[=:](.*)", seen))
    labels = {"wwid": "ID_SERIAL", "serial": "ID_SCSI_SERIAL", "vendor": "ID_VENDOR", "product": "ID_MODEL"}
    assert all(lun[key] == shown[label] for key, label in labels.items()), seen
    assert lun["write_cache"] == (shown["write_cache"] == "write back"), seen
    links = "sg_vpd --raw --page=0x83 /dev/{} | sg_inq --export --raw --page=0x83 --inhex=- | grep _LUN_[NT]"
    identifiers = guest.run(links.format(path)).out
    daemon.configure(config)

    with fio.Load(guest, f"{folder}/load", "--bs=32k", "--direct=1", size=8 * MiB) as load:
        if not SOAK:
            # targetcli starts slowly under emulation, so here the harness does its work.
            lio.stop()
            move = "targetcli() { :; }\n" + move
        recipes.run(daemon, move, name="move", timeout=300)
        lio.started = False
        daemon.wait_log("logged in", 2, timeout=120)
        load.wait_progress()
        wait_for_paths(guest, 2)
        assert guest.run(links.format(path)).out == identifiers

        # A path that the host finds anew joins the map only if iserd gives the same WWID.
        node = f"iscsiadm -m node -T {TARGET} -p {portals[0]}"
        guest.run(f"{node} --logout")
        wait_for_paths(guest, 1)
        guest.run(f"{node} --login")
        wait_for_paths(guest, 2)
        load.wait_progress()
    maps = guest.run("multipath -ll").out
    assert maps.count("LIO-ORG") == 1 and WWID in maps and maps.count("prio=50 ") == 1, maps
    guest.run(f"""
        grep ' {folder} ext4 rw' /proc/mounts
        sync; echo 1 >/proc/sys/vm/drop_caches
        cmp {guest.shared}/before {folder}/before
        umount {folder}
        e2fsck -fn {disk.path}""")
    assert not re.search("EXT4-fs (error|warning)|I/O error, dev dm-", guest.console())
