"""What is special to a ublk device. test_attach.py has what it shares with an NBD device."""

import os
import re
import signal
import struct

import pytest
from harness import KiB, MiB, fio, kernel, pattern, scaled, wait_until
from harness.attached import LINK, SYSFS, Site, load_drivers
from harness.daemon import Daemon, export, table
from harness.doctor import doctor, has
from harness.proxy import FLUSHES, WRITES, IscsiProxy
from harness.served import Served

UBLK = {"attach": True, "frontend": "ublk"}
# The kernel gives a device at most one queue for each CPU.
CPUS = int(os.environ.get("ISERD_LAB_CPUS", "2"))
FUA, UNMAP, WRITE_SAME = 0x08, 0x42, 0x93
FILE_SYSTEMS = {
    "ext4": (kernel.mount_new_ext4, 64 * MiB, "e2fsck -fn"),
    "xfs": (kernel.mount_new_xfs, 320 * MiB, "xfs_repair -n -f"),
}


@pytest.mark.sanitized
@pytest.mark.parametrize(("system", "fabric"), [("ext4", "siw"), ("xfs", None)])
def test_a_mount_on_two_queues_outlasts_a_cut_path_a_crash_and_a_stop(host, guest, system, fabric):
    mount, size, check = FILE_SYSTEMS[system]
    engine = [table("[engine]", reactors=2)]
    site = Site(host, guest, fabric, {"size": size}, proxied=True, sections=engine, queues=2, **UBLK)
    assert len(guest.run(f"ls {SYSFS}/mq").out.split()) == min(2, CPUS)
    folder = mount(guest, LINK)
    options = ["--bssplit=4k/60:64k/35:1m/5", "--fsync=16", "--ioengine=libaio", "--direct=1"]

    def load_on(cpu):
        pinned = f"--cpus_allowed={cpu % CPUS}"
        return fio.Load(guest, f"{folder}/file{cpu}", *options, pinned, size=8 * MiB, depth=8)

    with load_on(0) as first, load_on(1) as second:
        for fault in ["cut", signal.SIGKILL, signal.SIGTERM] * scaled(1, 5):
            if fault == "cut":
                connections = len(site.proxy.links)
                site.proxy.cut()
                wait_until(lambda known=connections: len(site.proxy.links) > known, "a new login", 120)
            else:
                site.restart(fault)
                site.daemon.wait_log("export is attached again", timeout=60)
            first.wait_progress()
            second.wait_progress()
        # Both of the device's queues then share the export's one.
        site.daemon.configure(export("data", site.url, **UBLK))
        site.restart(signal.SIGTERM)
        first.wait_progress()
        second.wait_progress()
    guest.run(["umount", folder])
    site.daemon.command("detach", "data")
    host.run(f"{check} {site.disk.path}")
    assert not re.search(r"I/O error|EXT4-fs error|XFS.*(rror|orrupt)", guest.console())


def test_each_kind_of_request_reaches_the_disk_and_partitions_appear(host, guest, tgt):
    disk = tgt.add(lun=2, size=16 * MiB, thin=True)
    partitions = b"".join(struct.pack("<4xB3xII", 0x83, start, 8192) for start in (2048, 10240))
    data = bytes(446) + partitions.ljust(64, b"\0") + b"\x55\xaa" + pattern(16 * MiB - 512)
    disk.path.write_bytes(data)
    proxy = IscsiProxy(host, tgt.start(), address=guest.host_address)
    load_drivers(guest)
    Daemon(guest, export("data", tgt.url(lun=2, via=proxy), **UBLK)).wait_log(
        "export is attached", timeout=60
    )
    guest.run(f"test -b $(readlink {LINK})p2")

    def commands_of(script):
        proxy.seen.clear()
        guest.run(script)
        return [pdu.cdb for pdu in proxy.commands(*WRITES, *FLUSHES, UNMAP, WRITE_SAME)]

    write = f"dd if=/dev/zero of={LINK} bs=4k count=1 seek=2560 oflag=direct"
    (plain,), (forced,) = commands_of(write), commands_of(f"{write},dsync")[:1]
    assert plain[0] in WRITES and not plain[1] & FUA and forced[1] & FUA
    assert commands_of(f"sync {LINK}")[0][0] in FLUSHES
    assert commands_of(f"blkdiscard -f -o 11M -l 1M {LINK}")[0][0] in (UNMAP, WRITE_SAME)
    guest.run(f"blkdiscard -f --zeroout -o 13M -l 1M {LINK}")
    assert disk.read(12 * MiB, 3 * MiB) == data[12 * MiB :][:MiB] + bytes(MiB) + data[14 * MiB :][:MiB]
    fio.verify(guest, LINK, size=scaled(12, 16) * MiB, depth=200, backing=disk)


def test_a_device_keeps_its_driver_and_size_while_it_is_in_use(host, guest):
    site = Site(host, guest, **UBLK)
    folder, as_nbd = kernel.mount_new_ext4(guest, LINK), export("data", site.url, attach=True)
    refused = site.daemon.reload(as_nbd, check=False)
    assert refused.status == 1 and "would change `frontend`" in refused.log

    site.target.luns[1]["size"] = 96 * MiB
    site.server.reload(str(site.target))
    site.restart(signal.SIGTERM)
    site.daemon.wait_log("it still uses ublk; for nbd, unmount, detach and attach it", timeout=60)
    status = site.daemon.command("status").out
    assert "its disk has grown to 96" in status and "this kernel cannot resize" in status
    assert site.size() == 64 * MiB
    guest.run(f"echo kept >{folder}/file; umount {folder}")

    site.daemon.command("detach", "data")
    site.daemon.command("attach", "data")
    assert (site.device()["frontend"], site.size()) == ("nbd", 96 * MiB)
    site.daemon.reload(export("data", site.url, **UBLK))
    wait_until(lambda: site.device()["frontend"] == "ublk", "the new device", 120)
    assert host.run(["debugfs", "-R", "cat file", site.disk.path]).out == "kept\n"


def test_a_crash_with_a_full_queue_and_one_during_recovery_lose_nothing(host, guest):
    site = Site(host, guest, proxied=True, **UBLK)
    site.proxy.stall()
    # No two of these can be merged.
    job = f"--name=full --filename={LINK} --direct=1 --ioengine=libaio --iodepth=160 --rw=write:4k"
    writer = guest.spawn(f"exec fio {job} --bs=4k --number_ios=160 --buffer_pattern=0x5a")
    guest.run(f"until [[ $(xargs <{SYSFS}/inflight) == '0 128' ]]; do sleep 0.05; done")
    site.daemon.kill()
    site.proxy.cut()
    site.proxy.resume()

    script = guest.shared / "begin_recovery.py"
    script.write_text(BEGIN_RECOVERY)
    guest.run(f"node=$(readlink {LINK}); python3 -S {script} ${{node#/dev/ublkb}}")
    site.daemon.start()
    assert writer.wait(240) == 0, writer.describe()
    assert site.disk.read(0, 160 * 8 * KiB) == (b"\x5a" * 4 * KiB + bytes(4 * KiB)) * 160


# What a daemon has done if it dies just after UBLK_U_CMD_START_USER_RECOVERY.
BEGIN_RECOVERY = """
import ctypes, mmap, os, struct, sys, time
call, parameters = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(120)
SETUP, ENTER, SQE128, URING_CMD, BEGIN, EBUSY = 425, 426, 1 << 10, 46, 0xC0207510, 16
control = os.open("/dev/ublk-control", os.O_RDWR)
while True:
    parameters.raw = struct.pack("8xI108x", SQE128)
    ring = call(SETUP, 1, parameters)
    rings, entries = mmap.mmap(ring, 4096), mmap.mmap(ring, 128, offset=0x10000000)
    (tail,), (completions,) = (struct.unpack_from("I", parameters, at) for at in (44, 100))
    struct.pack_into("B3xiI36xIH", entries, 0, URING_CMD, control, BEGIN, int(sys.argv[1]), 0xFFFF)
    struct.pack_into("I", rings, tail, 1)
    assert call(ENTER, ring, 1, 1, 1, None, None) == 1
    (result,) = struct.unpack_from("i", rings, completions + 8)
    if result != -EBUSY:
        sys.exit(result)
    time.sleep(0.2)
"""


def test_a_device_whose_export_is_gone_is_detached_unless_it_has_data_to_write(host, guest):
    site = Site(host, guest, prefix=["setpriv", "--bounding-set", "-sys_ptrace"], hold="forever", **UBLK)
    writer = guest.spawn(
        f"exec 3>{LINK}; head -c 4096 /dev/zero | tr '\\0' x >&3; echo dirty >&2; exec sleep 600"
    )
    writer.wait_log("dirty")
    site.daemon.configure()
    site.restart(signal.SIGTERM)
    assert "has I/O that is being held" in site.daemon.command("detach", "data", check=False).log

    site.daemon.reload(export("data", site.url, hold="forever", **UBLK))
    writer.kill()
    # The refused detach may still have the device open, and then the writer's close waits for nothing.
    wait_until(lambda: site.disk.read(0, 4096) == b"x" * 4096, "the data to be written", 120)
    site.daemon.configure()
    site.restart(signal.SIGKILL)
    site.daemon.command("detach", "data")
    guest.run("test -z $(ls -A /dev/iserd); while compgen -G '/dev/ublk[bc][0-9]*'; do sleep 0.1; done")


def test_what_keeps_ublk_from_working_is_named(host, guest):
    site = Site(host, guest, frontend="ublk")
    allow = "echo 0 >/proc/sys/kernel/io_uring_disabled"
    guest.cleanup.callback(guest.run, allow)

    def assert_named(by_attach, by_doctor):
        assert by_attach in site.daemon.command("attach", "data", check=False).log
        assert has(doctor(guest, site.daemon.config)["warning"], by_doctor)

    guest.run("until rmmod ublk_drv; do sleep 0.1; done")
    assert_named("run `modprobe ublk_drv`", "ublk_drv module is installed, but not loaded")
    guest.run("modprobe ublk_drv; echo 2 >/proc/sys/kernel/io_uring_disabled")
    assert_named("kernel.io_uring_disabled", "ublk needs io_uring")
    guest.run(allow)
    site.daemon.command("attach", "data")
    assert has(doctor(guest, site.daemon.config)["ok"], "the ublk driver is loaded, and has")


def test_a_daemon_refuses_a_store_on_its_own_device(host, guest):
    site = Site(host, guest, **UBLK)
    onward, folder = Served(guest), kernel.mount_new_ext4(guest, LINK)
    onward.luns = {1: {"path": LINK, "read_only": True}, 2: {"path": f"{folder}/new", "size": MiB}}
    onward.add(3, MiB)
    site.daemon.reload(export("data", site.url, **UBLK), str(onward))

    def errors():
        found = [lun["last_error"] for lun in site.daemon.status()["targets"][0]["luns"]]
        return "its store has not opened yet" not in found and found

    *refused, other = wait_until(errors, "each store to be tried", 120)
    assert ["which this daemon has attached" in each for each in refused] == [True, True] and not other
