"""The package on a host with systemd and udev, from boot to power-off. `make test-install` runs these."""

import contextlib
import re

import pytest
from harness import INITIATOR, MiB, wait_until
from harness.attached import FRONTENDS
from harness.daemon import BINARY, Daemon, export, table
from harness.lab import Guest, Unavailable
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

LOGICAL_VOLUME = """
    vgcreate vg /dev/iserd/data
    lvcreate --name lv --size 32M vg
    mkfs.ext4 -q /dev/vg/lv
    mkdir /mnt/lv
    echo '/dev/vg/lv /mnt/lv ext4 _netdev 0 2' >>/etc/fstab
    systemctl daemon-reload
    mount /mnt/lv
"""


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
        target = Served(host)
        self.disk = target.add(1, 256 * MiB)
        target.add(2, 256 * MiB)
        Daemon(host, str(target))
        self.proxy = IscsiProxy(host, target, address=Guest.host_address)
        self.portal = f"iscsi://{self.proxy.address}:{self.proxy.port}/{target.name}"
        self.configure(data=1, mirror=2)
        if frontend == "ublk":
            self.run("modprobe ublk_drv; echo ublk_drv >/etc/modules-load.d/ublk.conf")
        self.run("systemctl restart iserd")
        self.wait_for("test -b /dev/iserd/data -a -b /dev/iserd/mirror")

    def configure(self, **luns):
        keys = {"attach": True, "hold": HOLD, "frontend": self.frontend}
        exports = (export(name, f"{self.portal}/{lun}", **keys) for name, lun in luns.items())
        config = table("[initiator]", name=INITIATOR) + "".join(exports)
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
    site.run(f"{LOGICAL_VOLUME} echo first >/mnt/lv/file")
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
    site.run(f"""{LOGICAL_VOLUME}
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
