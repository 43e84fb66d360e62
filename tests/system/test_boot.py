"""The package on a host with systemd and udev, from boot to power-off. `make test-install` runs these."""

import contextlib
import re
import shutil

import pytest
from harness import INITIATOR, MiB, recipes, wait_until
from harness.attached import FRONTENDS
from harness.daemon import BINARY, Daemon, export, table
from harness.lab import Guest, Unavailable, kernel_module
from harness.machine import Host
from harness.package import build_deb
from harness.proxy import FLUSHES, WRITES, IscsiProxy
from harness.served import Served
from harness.system import System

pytestmark = [pytest.mark.install, pytest.mark.lab]

# With this `hold`, a power-off that waits for it never ends. So no test needs to time one.
HOLD = "forever"
DEADLINE = 600
FUA, BUSY = 0x08, 0x08
# Something that gave up waiting, or was left behind.
GAVE_UP = r"timed out\. (Terminating|Killing)|timed out, issuing|blocked for more than|Cannot finalize"
IO_ERROR = r"I/O error|EXT4-fs error|Disk failure"

LVM_RECIPE = "LVM on an attached device"
EXAMPLE_URL = "iser://192.0.2.1/iqn.2026-01.com.example:store/1"
# LIO makes this identity from that serial number.
SERIAL = "a1b2c3d4e5f60718293a4b5c6"
NAA = f"6001405{SERIAL}"


@pytest.fixture(scope="module")
def installed(lab, tmp_path_factory):
    """A system's disk with the package on it."""
    lab.halt()
    folder = tmp_path_factory.mktemp("installed")
    with contextlib.ExitStack() as cleanup:
        try:
            disk = System.new_disk(folder / "disk")
            system = System(lab.shared, disk)
            guest = system.start(folder, cleanup)
        except Unavailable as reason:
            pytest.skip(f"the lab cannot run: {reason}")
        guest.run(["dpkg", "--install", build_deb(Host(folder, cleanup), BINARY.parent)], timeout=DEADLINE)
        seconds, _ = system.power_off(guest, DEADLINE)
    print(f"power-off with no device: {seconds:.1f} s")
    return disk


class Site:
    """A booted system whose daemon has attached "data" and "mirror", from a target on the host."""

    def __init__(self, host, lab, installed, frontend):
        self.host = host
        self.frontend = frontend
        self.system = System(lab.shared, System.new_disk(host.scratch / "system", installed))
        self.boot()
        self.target = target = Served(host)
        self.disk = target.add(1, 256 * MiB, wwid=f"naa.{NAA}")
        target.add(2, 256 * MiB)
        self.server = Daemon(host, str(target))
        self.proxy = IscsiProxy(host, target, address=Guest.host_address)
        self.portal = f"iscsi://{self.proxy.address}:{self.proxy.port}/{target.name}"
        self.configure(data=1, mirror=2)
        if frontend == "ublk":
            self.run("modprobe ublk_drv; echo ublk_drv >/etc/modules-load.d/ublk.conf")
        self.run("systemctl restart iserd")
        self.wait_for("test -b /dev/iserd/data -a -b /dev/iserd/mirror")

    def export(self, name, lun):
        return export(name, f"{self.portal}/{lun}", attach=True, hold=HOLD, frontend=self.frontend)

    def configure(self, *sections, **luns):
        exports = (self.export(name, lun) for name, lun in luns.items())
        config = table("[initiator]", name=INITIATOR) + "".join([*sections, *exports])
        self.run(f"cat >/etc/iserd/iserd.toml <<'END'\n{config}END")

    def boot(self):
        self.guest = self.system.start(self.host.shared, self.host.cleanup)

    def run(self, script, check=True):
        return self.guest.run(script, check=check, timeout=DEADLINE)

    def wait_for(self, condition):
        self.run(f"until {condition}; do sleep 0.2; done")

    def power_off(self):
        seconds, console = self.system.power_off(self.guest, DEADLINE)
        print(f"power-off: {seconds:.1f} s")
        assert not re.search(GAVE_UP, console), console
        return console

    def power_off_cleanly(self):
        console = self.power_off()
        assert not re.search(f"{IO_ERROR}|iserd.*Failed with result", console), console
        commands = self.proxy.commands(*WRITES, *FLUSHES)
        for lun in {command.header[9] for command in commands}:
            *_, last = (command for command in commands if command.header[9] == lun)
            assert last.cdb[0] in FLUSHES or last.cdb[1] & FUA


@pytest.fixture(params=FRONTENDS)
def site(request, host, lab, installed):
    return Site(host, lab, installed, request.param)


def test_a_logical_volume_in_fstab_keeps_its_data_from_boot_to_boot(site):
    site.configure()
    site.run("iserd reload")
    config, create, grow = recipes.blocks(LVM_RECIPE, {EXAMPLE_URL: f"{site.portal}/1"})
    site.configure(config + f'hold = "{HOLD}"\nfrontend = "{site.frontend}"\n')
    site.run(f"{create} echo first >/mnt/lv/file")
    if site.frontend == "nbd":
        site.target.luns[1]["size"] = 512 * MiB
        site.server.reload(str(site.target))
        site.wait_for(f"[[ $(blockdev --getsize64 /dev/iserd/data) == {512 * MiB} ]]")
        site.run(grow)
        assert int(site.run("findmnt --noheadings --bytes --output SIZE /mnt/lv").out) > 400 * MiB
    site.power_off_cleanly()

    site.boot()
    site.run("mountpoint /mnt/lv; echo second >>/mnt/lv/file")
    site.run("systemctl restart iserd iserd-shutdown; mountpoint /mnt/lv; echo third >>/mnt/lv/file")
    site.power_off_cleanly()

    site.boot()
    assert site.run("cat /mnt/lv/file").out == "first\nsecond\nthird\n"
    assert "recovering journal" not in site.system.console()


def test_a_deep_stack_that_systemd_knows_nothing_of_is_taken_down(site):
    """ext4 on a loop device on ext4 on LVM on dm-crypt on md on partitions, with swap, all in use."""
    unlock = "cryptsetup open --type plain --cipher aes-xts-plain64 --key-file /root/key /dev/md/pair vault"
    site.run(f"""
        for name in data mirror; do echo ,200M | sfdisk --quiet /dev/iserd/$name; done
        udevadm settle
        mdadm --create /dev/md/pair --run --assume-clean --level 1 --raid-devices 2 \\
            $(realpath /dev/iserd/data)p1 $(realpath /dev/iserd/mirror)p1
        head -c 64 /dev/urandom >/root/key
        {unlock}
        vgcreate vg /dev/mapper/vault
        lvcreate --name swap --size 16M vg
        lvcreate --name raw --size 4M vg
        lvcreate --name outer --size 96M vg
        mkswap /dev/vg/swap
        swapon /dev/vg/swap
        mkfs.ext4 -q /dev/vg/outer
        mount --mkdir /dev/vg/outer '/mnt/the outer'
        cd '/mnt/the outer'
        dd if=/dev/zero of=swap bs=1M count=4
        mkswap swap
        swapon swap
        mkfs.ext4 -q image 16M
        mount --mkdir -o loop image /mnt/inner
        echo unsynced >/mnt/inner/file
        systemd-run --unit slow --remain-after-exit \\
            -p 'ExecStop=/bin/sh -c "sleep 3; echo late >>/mnt/inner/file"' true
        systemd-run --unit stray -p KillMode=none -p DefaultDependencies=no \\
            -p StandardOutput=append:/mnt/inner/file -p StandardError=null \\
            sh -c 'trap "echo stray; exit" TERM; while sleep 1 || true; do :; done'
    """)
    site.power_off_cleanly()

    site.boot()
    site.wait_for("test -b /dev/md/pair")
    assert re.search(r"State : clean\s*\n", site.run("mdadm --detail /dev/md/pair").out)
    site.run(unlock)
    site.wait_for("test -b /dev/vg/outer")
    site.run("mount -o ro /dev/vg/outer '/mnt/the outer'; mount -o ro,loop '/mnt/the outer/image' /mnt/inner")
    assert site.run("cat /mnt/inner/file").out == "unsynced\nlate\nstray\n"
    assert "recovery" not in site.run("dmesg | grep EXT4").out


@pytest.mark.parametrize("fault", ["refusing", "silent", "sick", "no daemon"])
def test_power_off_does_not_wait_for_a_disk_that_is_gone(site, fault):
    site.run(f"""{recipes.blocks(LVM_RECIPE)[1]}
        mkfs.ext4 -q /dev/iserd/mirror
        mount --mkdir /dev/iserd/mirror /mnt/plain
        echo unsynced | tee /mnt/lv/file /mnt/plain/file
    """)
    if fault == "refusing":
        site.proxy.down()
    elif fault == "silent":
        site.proxy.stall()
    elif fault == "sick":
        site.proxy.rewrite = lambda pdu: (
            pdu.as_status(BUSY) if pdu.has_status and site.proxy.answers(pdu, *WRITES, *FLUSHES) else None
        )
    else:
        site.run("systemctl stop iserd")
    has_no_path = fault in ("refusing", "silent")
    cause = "no path for longer than hold" if has_no_path else f"nothing answers on /dev/{site.frontend}"
    assert cause in site.power_off()


def test_a_short_outage_at_power_off_loses_nothing(site):
    site.run("mkfs.ext4 -q /dev/iserd/data; mount --mkdir /dev/iserd/data /mnt/data")
    site.run("echo unsynced >/mnt/data/file")
    site.proxy.down()

    def end_the_outage():
        wait_until(lambda: "the host is powering off" in site.system.console(), "the shutdown", DEADLINE)
        site.proxy.up()

    site.system.power_off(site.guest, DEADLINE, meanwhile=end_the_outage)
    site.host.run(["e2fsck", "-fn", site.disk.path])
    assert site.host.run(["debugfs", "-R", "cat file", site.disk.path]).out == "unsynced\n"


def test_udev_and_detach_work_under_the_unit(site):
    # A folder in its place makes the link come long after the device.
    site.run("iserd detach data; mkdir /dev/iserd/data; systemctl reload iserd; udevadm settle")
    assert site.run("systemctl is-active dev-iserd-data.device", check=False).out == "inactive\n"
    site.run("rmdir /dev/iserd/data; systemctl restart iserd; systemctl start dev-iserd-data.device")

    site.run("mkfs.ext4 -q -L mine /dev/iserd/data")
    site.wait_for("test /dev/disk/by-label/mine -ef /dev/iserd/data")

    site.run("systemd-run --unit holder -p StandardInput=file:/dev/iserd/mirror sleep infinity")
    site.wait_for("test /proc/$(systemctl show -P MainPID holder)/fd/0 -ef /dev/iserd/mirror")
    refused = site.run("iserd detach mirror", check=False)
    assert refused.status == 1 and re.search(r"is open in process \d+ \(sleep\)", refused.log)
    site.configure()
    assert site.run("systemctl reload iserd", check=False).status == 1
    site.wait_for("iserd status")
    site.run("for name in data mirror; do dd if=/dev/iserd/$name of=/dev/null count=1 iflag=direct; done")

    site.run("systemctl stop holder; systemctl reload iserd")
    assert site.run("ls -A /dev/iserd").out == ""


def test_links_follow_the_partitions_and_the_identity(site):
    def links(device):
        """Those that lead to it, but not the ones for what is on it."""
        find = f"find -L /dev/iserd /dev/disk/by-id -samefile {device} 2>/dev/null || true"
        return sorted(site.run(f"udevadm settle; {find}").out.split())

    def partition(name, count):
        site.run(f"printf ',8M\\n%.0s' $(seq {count}) | sfdisk --quiet --lock '/dev/iserd/{name}'")

    scsi = [f"/dev/disk/by-id/scsi-3{NAA}", f"/dev/disk/by-id/wwn-0x{NAA}"]
    own = [f"/dev/disk/by-id/iserd-naa.{NAA}", "/dev/iserd/data"]
    node = site.run("realpath /dev/iserd/data").out.strip()
    partition("data", 2)
    assert links(node) == sorted(own + scsi)
    assert links(f"{node}p2") == sorted(f"{each}-part2" for each in own + scsi)
    partition("data", 1)
    site.run("udevadm settle; ! compgen -G '/dev/iserd/*-part2' && ! compgen -G '/dev/disk/by-id/*-part2'")

    # The same identity under the kernel's SCSI stack, with the names that udev's own rules give it.
    shutil.copy(kernel_module(site.run("uname -r").out.strip(), "tcm_loop"), site.host.shared)
    site.run(f"""
        modprobe -a sd_mod target_core_file
        insmod {site.host.shared}/tcm_loop.ko.xz
        mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        store=/sys/kernel/config/target/core/fileio_0/disk
        port=/sys/kernel/config/target/loopback/naa.5001405000000001/tpgt_1
        mkdir -p $store $port/lun/lun_0
        echo fd_dev_name=/root/disk,fd_dev_size={MiB} >$store/control
        echo 1 >$store/enable
        echo {SERIAL} >$store/wwn/vpd_unit_serial
        echo naa.5001405000000002 >$port/nexus
        ln -s $store $port/lun/lun_0/disk
    """)
    site.wait_for("test -b /dev/sda")
    site.run(f"udevadm settle; udevadm trigger {node}")
    assert (links("/dev/sda"), links(node)) == (scsi, own)
    site.run("rm /sys/kernel/config/target/loopback/*/tpgt_1/lun/lun_0/disk")
    assert links(node) == sorted(own + scsi)

    # An export never shares its link with a partition.
    site.configure(**{"data": 1, "data-part1": 2})
    assert "is the name for a partition of /dev/iserd/data" in site.run("iserd reload").log
    assert "/dev/iserd/data-part1" in links(f"{node}p1")
    site.run("systemctl restart iserd")
    site.wait_for("iserd status")
    site.run(f"udevadm trigger --settle {node}p1")
    assert site.run("blockdev --getsize64 /dev/iserd/data-part1").out == f"{256 * MiB}\n"

    # A discovered export's name has a character that udev would replace.
    site.configure()
    site.run("iserd reload")
    site.run("udevadm settle; ! compgen -G '/dev/iserd/*' && ! compgen -G '/dev/disk/by-id/*'")
    portal = site.portal.rpartition("/")[0]
    site.configure(table("[[discover]]", portal=portal, attach=True, frontend=site.frontend))
    link = f"/dev/iserd/{site.target.name}%2F1-part1"
    site.run(f"""iserd reload
        udevadm wait {link}
        mkfs.ext4 -q {link}
        mkdir /mnt/one /mnt/two
        echo '{link} /mnt/one ext4 _netdev 0 0' >>/etc/fstab
        echo '{scsi[1]}-part1 /mnt/two ext4 _netdev 0 0' >>/etc/fstab""")
    site.power_off_cleanly()
    site.boot()
    site.run("mountpoint /mnt/one; mountpoint /mnt/two")


def test_a_socket_for_another_user_works_under_the_unit(host, lab, installed):
    site = Site(host, lab, installed, "nbd")
    socket = {"path": "/run/iserd/vm1.sock", "owner": "qemu", "group": "kvm", "mode": "0660"}
    site.configure(export("vm1", f"{site.portal}/1", socket=socket))
    connect = "perl -MIO::Socket -e '$s = IO::Socket::UNIX->new(shift) or die $!; read $s, $_, 8; print'"
    site.run("useradd --system qemu")
    for step in ("systemctl reload iserd", "systemctl restart iserd", "systemctl kill -s KILL iserd"):
        site.run(step)
        site.wait_for("systemctl is-active iserd && iserd status")
        site.run("systemctl reload iserd")
        assert site.run("stat -c '%U %G %a' /run/iserd/vm1.sock").out == "qemu kvm 660\n"
        tries = (f"runuser -u qemu -- {connect} /run/iserd/{name}.sock" for name in ("vm1", "nbd", "control"))
        ran = site.run("; ".join(f"{each} || true" for each in tries))
        assert ran.out == "NBDMAGIC" and ran.log.count("Permission denied") == 2


def test_the_package_needs_no_ceph(host, lab, installed):
    guest = System(lab.shared, System.new_disk(host.scratch / "system", installed)).start(
        host.shared, host.cleanup
    )
    assert not re.search("librbd|librados", guest.run("ldconfig -p").out)
    assert "verified" in guest.run("iserd demo --once", timeout=DEADLINE).out
