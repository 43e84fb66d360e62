"""Stores that take a kernel to make: block devices, and ones that fail, fill up or hang."""

import pytest
from harness import INITIATOR, TARGET, MiB, kernel, pattern, scsi, wait_until
from harness.daemon import Daemon
from harness.loop import loop_devices
from harness.raw import FINAL, GOOD, READS, SIMPLE, Raw, read10, write10
from harness.served import Served

DATA = pattern(64 * 1024)


class Mapped:
    """A device-mapper device on 16 MiB of another, whose behaviour can change while it is open."""

    def __init__(self, guest, device):
        self.guest, self.name = guest, guest.unique("mapped")
        self.path = f"/dev/mapper/{self.name}"
        self.working = f"linear {device} 0"
        guest.run(f"""modprobe dm_mod
            dmsetup create --noudevsync {self.name} --table '0 32768 {self.working}'
            dmsetup mknodes {self.name}""")
        guest.cleanup.callback(self.control, "remove")

    def control(self, action):
        self.guest.run(["dmsetup", action, "--noudevsync", "--nolockfs", self.name])

    def become(self, table, length=32768, *more):
        lines = "\n".join([f"0 {length} {table}", *more])
        self.guest.run(f"dmsetup load {self.name} <<<'{lines}'")
        self.control("resume")


def serve(host, guest, *luns, up=None):
    """Serves the LUNs from 1 on. Returns the daemon, and a session that expects those in `up`, or all."""
    target = Served(guest)
    target.luns = dict(enumerate(luns, 1))
    daemon = Daemon(guest, str(target))
    up = target.luns if up is None else up
    for lun in up:
        daemon.wait_log(f"LUN {lun} serves")  # a start waits only briefly for a store
    return daemon, Raw(host, target).login(luns=up)


def test_devices_and_files_hold_their_data_buffered_and_direct(host, guest):
    *devices, (formatted, _) = loop_devices(guest, 512, 4096, 4096, 512)
    folder = kernel.mount_new_ext4(guest, formatted)
    luns = [
        {"path": devices[0][0], "direct": True, "write_cache": False},
        {"path": devices[1][0]},
        {"path": devices[2][0], "direct": True, "block_size": 4096},
        {"path": f"{folder}/direct", "size": 4 * MiB, "direct": True},
    ]
    _, peer = serve(host, guest, *luns)
    (guest.shared / "data").write_bytes(DATA)
    for lun, file in enumerate([*(file for _, file in devices), luns[3]["path"]], 1):
        block = luns[lun - 1].get("block_size", 512)
        for offset in (0, MiB + block):
            assert scsi.send(peer, write10(offset // block, len(DATA) // block), DATA, lun).status == GOOD
        assert peer.run(read10(MiB // block + 1, len(DATA) // block), len(DATA), lun).data == DATA
        assert scsi.flush(peer, lun).status == GOOD
        assert scsi.unmap(peer, 0, MiB // block + 1, lun).status == GOOD
        assert scsi.flush(peer, lun).status == GOOD
        guest.run(
            f"cmp -n {len(DATA)} {file} {guest.shared}/data {MiB + block}; cmp -n {MiB} {file} /dev/zero"
        )
    assert guest.run(["mkfs.ext4", "-q", devices[1][0]], check=False).lines("in use|busy")


def test_what_is_mounted_is_refused_until_it_is_not(host, guest):
    (device, file), (coarse, _), (small, _) = loop_devices(guest, 512, 4096, 512)
    folder = kernel.mount_new_ext4(guest, device)
    coarse = {"path": coarse, "direct": True}
    small = {"path": small, "size": "1GiB"}
    absent = {"path": "/dev/absent", "size": MiB}
    daemon, peer = serve(host, guest, {"path": device}, {"path": file}, coarse, small, absent, up=())
    causes = [
        "is mounted",
        f"in use as {device}",
        "units of 4096 bytes",
        "less than `size`",
        "does not exist",
    ]
    for lun, cause in enumerate(causes, 1):
        daemon.wait_log(f"LUN {lun} is down.*{cause}")
    guest.run(["umount", folder])
    wait_until(lambda: peer.luns() == [1], "the device to be served")


def test_a_served_device_is_left_to_udev_and_still_kept_from_others(host, guest):
    (device, _), (busy, _), (image, file) = loop_devices(guest, 512, 512, 512)
    tool = guest.spawn(f"exec 3<{busy}; flock 3; echo holding >&2; exec sleep 600")
    tool.wait_log("holding")
    guest.run(f"ln -s {device} alias; printf vhdxfile | dd of={file} conv=notrunc status=none")
    paths = (device, guest.scratch / "alias", busy, image)
    daemon, peer = serve(host, guest, *({"path": path} for path in paths), up=())
    for lun, cause in {"[12]": "in use by another program", 3: "locked", 4: "VHDX image"}.items():
        daemon.wait_log(f"LUN {lun} is down.*{cause}")
    daemon.wait_log("LUN [12] serves")
    assert peer.luns() in ([1], [2])
    # udev takes the first before it runs its rules, and the second to read a partition table again.
    guest.run(f"flock --nonblock --shared {device} true; flock --nonblock --exclusive {device} true")


def test_a_device_that_shrank_does_not_get_its_blocks_back(host, guest):
    (first, first_file), (second, second_file) = loop_devices(guest, 512, 512)
    daemon, peer = serve(host, guest, {"path": first}, {"path": second, "direct": True})

    def resize(size):
        guest.run(f"truncate -s {size} {first_file} {second_file}; losetup -c {first}; losetup -c {second}")

    for lun in (1, 2):
        assert peer.write(8192, DATA, lun).status == GOOD and scsi.flush(peer, lun).status == GOOD
    resize(MiB)
    # The first is left idle.
    assert peer.write(16384, DATA, lun=2).sense == scsi.WRITE_ERROR
    daemon.wait_log("its store has shrunk", 2)
    resize(16 * MiB)
    for lun in (1, 2):
        assert peer.complete(peer.read_command(8192, 4096, lun=lun)).sense == scsi.READ_ERROR
    daemon.command("reload")
    wait_until(lambda: peer.luns() == [], "both LUNs to be withdrawn")


def test_a_device_that_has_no_length_for_a_while_returns_as_the_same_disk(host, guest):
    ((device, file),) = loop_devices(guest, 512)
    daemon, _ = serve(host, guest, {"path": device})
    serial = daemon.wait_log("LUN 1 serves").split()[-1]
    assert daemon.stop() == 0
    guest.run(f"truncate -s 0 {file}; losetup -c {device}")
    daemon.start()
    daemon.wait_log("has no length")
    guest.run(f"truncate -s {16 * MiB} {file}; losetup -c {device}")
    assert serial in daemon.wait_log("LUN 1 serves")


def test_a_failed_flush_stays_failed(host, guest):
    device = Mapped(guest, loop_devices(guest, 512)[0][0])
    daemon, peer = serve(host, guest, {"path": device.path}, {"size": MiB})
    device.become("error")
    assert peer.write(0, DATA).status == GOOD
    assert scsi.flush(peer).sense == scsi.WRITE_ERROR
    assert peer.complete(peer.read_command(4096, 4096)).sense == scsi.READ_ERROR

    # Linux has forgotten the lost write by now, and would let the next flush succeed.
    device.become(device.working)
    assert scsi.flush(peer).sense == scsi.WRITE_ERROR
    assert peer.read(4096, 4096) == bytes(4096)
    assert scsi.flush(peer, lun=2).status == GOOD
    daemon.wait_log("LUN 1: a flush failed")
    assert daemon.stop() != 0


def test_growing_a_file_hides_no_lost_write_from_the_next_flush(host, guest):
    loop = loop_devices(guest, 512)[0][0]
    device = Mapped(guest, loop)
    file = f"{kernel.mount_new_ext4(guest, device.path)}/disk"
    extent = guest.run(f"""dd if=/dev/zero of={file} bs=1M count=1 conv=fsync status=none
        filefrag -v -b512 {file} | grep '^ *0:'""")
    bad = int(extent.out.split(":")[2].split("..")[0])
    target = Served(guest)
    target.luns = {1: {"path": file, "size": MiB}}
    daemon = Daemon(guest, str(target))
    peer = Raw(host, target).login()
    device.become(device.working, bad, f"{bad} 8 error", f"{bad + 8} {32760 - bad} linear {loop} {bad + 8}")
    assert peer.write(0, DATA).status == GOOD
    target.luns[1]["size"] = 2 * MiB
    daemon.reload(str(target), check=False)
    assert scsi.is_ready(peer) and scsi.flush(peer).sense == scsi.WRITE_ERROR
    assert daemon.stop() != 0


def test_a_new_file_is_a_new_disk_also_without_birth_times(guest):
    device, folder = loop_devices(guest, 512)[0][0], guest.unique("/run/mount")
    guest.run(f"mkfs.ext4 -q -I 128 {device}; mkdir {folder}; mount {device} {folder}")
    guest.cleanup.callback(guest.run, ["umount", folder])
    replace = f"rm -f {folder}/disk; sync; truncate -s 1M {folder}/disk; stat -c '%i %W' {folder}/disk"
    inode = guest.run(replace).out
    target = Served(guest)
    target.luns = {1: {"path": f"{folder}/disk"}}
    daemon = Daemon(guest, str(target))

    def serial():
        return daemon.wait_log("serial number").split("serial number ")[1]

    first = serial()
    assert daemon.stop() == 0
    guest.run(f"umount {folder}; mount {device} {folder}")
    daemon.start()
    assert serial() == first and daemon.stop() == 0
    assert guest.run(replace).out == inode and inode.endswith(" 0\n")
    daemon.start()
    assert serial() != first


@pytest.mark.parametrize("kind", ["ext4", "tmpfs"])
def test_a_full_file_system_is_reported_as_such_until_there_is_room(host, guest, kind):
    if kind == "ext4":
        folder = kernel.mount_new_ext4(guest, loop_devices(guest, 512, size=4 * MiB)[0][0])
    else:
        folder = guest.unique("/run/small")
        guest.run(f"mkdir {folder}; mount -t tmpfs -o size=2m none {folder}")
        guest.cleanup.callback(guest.run, ["umount", folder])
    _, peer = serve(host, guest, {"path": f"{folder}/disk", "size": 64 * MiB})
    starts = range(0, 8 * MiB // 512, len(DATA) // 512)
    refused, outcome = next((lba, done) for lba in starts if (done := peer.write(lba, DATA)).status != GOOD)
    assert outcome.sense == scsi.OUT_OF_SPACE
    assert peer.read(0, len(DATA)) == DATA and peer.read(starts[-1], len(DATA)) == bytes(len(DATA))
    assert scsi.flush(peer).status == GOOD
    assert scsi.unmap(peer, 0, MiB // 512).status == GOOD
    guest.run(["sync", "--file-system", folder])
    assert peer.write(refused, DATA).status == GOOD


def test_hung_devices_stall_no_other_lun(host, guest):
    first, second, third = (device for device, _ in loop_devices(guest, 512, 512, 512))
    hung, healthy = [Mapped(guest, first), Mapped(guest, second)], {"path": third}
    _, peer = serve(host, guest, {"path": hung[0].path}, {"path": hung[1].path, "direct": True}, healthy)
    for device in hung:
        device.control("suspend")
        guest.cleanup.callback(device.control, "resume")
    stuck = []
    for lun in (1, 2):
        stuck += [peer.command(b"\x35" + bytes(9), lun=lun)]
        stuck += [peer.command(read10(n * 1024, 8), FINAL | SIMPLE | READS, 4096, lun=lun) for n in range(20)]
        stuck += [peer.write_command(n * 1024 + 513, 512, DATA[:512], lun=lun) for n in range(20)]
    peer.send(*stuck)

    peer.ping()
    assert peer.read(8192, 4096, lun=3) == bytes(4096)
    assert peer.write(0, DATA, lun=3).status == GOOD and scsi.flush(peer, lun=3).status == GOOD
    for device in hung:
        device.control("resume")
    assert {outcome.status for outcome in peer.finish(len(stuck)).values()} == {GOOD}


def test_linux_and_sg3_utils_accept_the_disk(host, guest):
    target = Served(host, address=guest.host_address, allow=[INITIATOR])
    disk = target.add(1, 3 << 40, serial="large-disk")
    Daemon(host, str(target))
    device = kernel.OpenIscsi(guest, "tcp").login(target.authority, TARGET)
    (guest.shared / "data").write_bytes(DATA)
    far = (3 << 40) - len(DATA)
    found = guest.run(f"""
        cd /sys/block/{device.removeprefix("/dev/")}
        cat size queue/write_cache queue/fua device/wwid device/scsi_disk/*/provisioning_mode
        dd if={guest.shared}/data of={device} bs=64k oflag=direct status=none
        generic=/dev/$(ls device/scsi_generic)
        sg_xcopy if=$generic of=$generic bs=512 count={len(DATA) // 512} seek={far // 512} >&2
        blkdiscard --length {len(DATA)} {device}
        echo 'write through' >$(echo device/scsi_disk/*/cache_type)
        cat device/scsi_disk/*/cache_type
        sg_rtpg --decode {device} | grep -o 'active/optimized'
        sg_persist --out --register --param-sark=a1 {device} >&2
        sg_persist --out --reserve --param-rk=a1 --prout-type=5 {device} >&2
        sg_persist --in --read-full-status {device} | grep -o -e 'Reservation holder' -e {INITIATOR}
    """)
    assert found.out.splitlines() == [
        *(str((3 << 40) // 512), "write back", "1", "naa.34220200fdba89e0", "unmap"),
        *("write through", "active/optimized", "Reservation holder", INITIATOR),
    ]
    assert disk.read(far, len(DATA)) == DATA and disk.allocated() == len(DATA)
