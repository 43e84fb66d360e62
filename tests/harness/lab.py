"""The lab: one long-lived Linux guest under QEMU, with software RDMA and the NBD driver.

Two tap devices join it to the test run's namespace, so each side reaches every port of the other:

    card   guest                    host
    eth0   10.0.2.15  fd00:2::15    10.0.2.2  fd00:2::2
    eth1   10.0.3.15  fd00:3::15    10.0.3.2  fd00:3::2
"""

import contextlib
import fcntl
import os
import re
import select
import shutil
import socket
import subprocess
from pathlib import Path

from . import ROOT, wait_until
from .machine import Host, Machine, Process

SCRIPTS = ROOT / "tests/lab"
AGENT = ("10.0.9.15", 22)
SUBNETS = (2, 3)
CONTROL_SUBNET = 9
MOST_GUESTS = 2
# Every feature that QEMU has, and a thread for each CPU.
FULL_EMULATION = ("-accel", "tcg", "-cpu", "max")
# This takes much less of a busy host's time. Linux copies memory faster on an older CPU, and CPUs that take
# turns on one thread do not spin while they wait for each other.
CHEAP_EMULATION = ("-accel", "tcg,thread=single", "-cpu", "Westmere")
KERNEL_FAULT = r"Oops|kernel BUG|WARNING: CPU|blocked for more than"
# LIO keeps the ID of a connection that it rejects while its portal closes. The ID has no queue pair, and so
# the kernel crashes when its device is removed.
LEAKED_BY_LIO = r"^(?!.*lqpn).*\[ib_isert\]"


class Unavailable(Exception):
    """The lab cannot run on this machine."""


def _image():
    if not shutil.which("qemu-system-x86_64"):
        raise Unavailable("QEMU is not installed: run make setup")
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        raise Unavailable("no access to /dev/net/tun")
    found = subprocess.run([SCRIPTS / "prepare", "--check"], capture_output=True, text=True, check=False)
    if found.returncode != 0:
        raise Unavailable("the guest is not built: run tests/lab/prepare")
    return Path(found.stdout.strip())


def kernel_module(release, name):
    """The file of a module that the guests' image leaves out."""
    (found,) = (_image().parent / f"linux-{release}/kernel").rglob(f"{name}.ko.xz")
    return found


def _take_slot(folder):
    """Returns a locked file, or None while other test runs have `MOST_GUESTS` guests running."""
    for number in range(MOST_GUESTS):
        slot = (folder / f"guest{number}.lock").open("w")
        try:
            fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            slot.close()
        else:
            return slot
    return None


class _GuestProcess(Process):
    def __init__(self, job, lab):
        super().__init__(job)
        self._lab = lab
        self._socket = socket.create_connection(AGENT, timeout=60)
        self._socket.sendall(f"{job}\n".encode())
        self.pid = self._read_number()

    def wait_log(self, pattern, count=1, timeout=30):
        """Waits longer than on the host: the guest is emulated, and shares the cores with another."""
        return super().wait_log(pattern, count, 4 * timeout)

    def _read_number(self):
        line = b""
        while not line.endswith(b"\n"):
            byte = self._socket.recv(1)
            if not byte:
                raise ConnectionError(f"the guest dropped {self.job.name}")
            line += byte
        return int(line)

    def _reap(self, timeout):
        if not self._lab.running:
            return 255
        if not select.select([self._socket], [], [], timeout)[0]:
            return None
        with self._socket:
            return self._read_number()

    def _signal(self, target, number):
        job = Path(f"{self.job}.signal")
        Path(f"{job}.sh").write_text(f"kill -{int(number)} -- {target}\n")
        _GuestProcess(job, self._lab).wait()


class Lab:
    """The QEMU process. It boots on first use, and again only after a test left it unusable."""

    kernel_arguments, qemu_options = "", ()

    def __init__(self, shared, emulation=FULL_EMULATION):
        self.shared = shared
        self._emulation = emulation
        self.monitor = shared / "monitor"
        self.fabrics = ()
        self._qemu = None
        self._cleanup = contextlib.ExitStack()

    @property
    def running(self):
        return self._qemu is not None and self._qemu.running

    def console(self):
        return self._qemu.out if self._qemu else ""

    def boot(self):
        if self.running:
            return
        try:
            self._boot_once()
        except TimeoutError:
            # On a busy host the emulated kernel can stall while it boots, before any test has run in it.
            self._boot_once()

    def _boot_once(self):
        self.halt()
        image = _image()
        slot = wait_until(lambda: _take_slot(image.parent), "another test run's guest to end", 3600)
        self._cleanup.enter_context(slot)
        host = Host(self.shared, self._cleanup)
        cards = []
        for subnet in (*SUBNETS, CONTROL_SUBNET):
            tap = f"lab{subnet}"
            host.run(f"""
                ip tuntap add {tap} mode tap
                echo 1 >/proc/sys/net/ipv6/conf/{tap}/keep_addr_on_down
                ip addr add 10.0.{subnet}.2/24 dev {tap}
                ip addr add fd00:{subnet}::2/64 dev {tap} nodad
                ip link set {tap} up""")
            self._cleanup.callback(subprocess.run, ["ip", "link", "delete", tap], check=True)
            cards += ["-netdev", f"tap,id={tap},ifname={tap},script=no,downscript=no"]
            cards += ["-device", f"virtio-net-pci,netdev={tap},romfile=,mac=52:54:00:00:{subnet:02}:15"]
        kernel_line = (
            "console=ttyS0 panic=-1 mitigations=off loglevel=5 nokaslr audit=0 init_on_alloc=0 "
            f"cryptomgr.notests LAB_SHARE={self.shared} LAB_AGENT={SCRIPTS / 'agent'}"
        )
        self._qemu = host.spawn(
            [
                *("qemu-system-x86_64", *self._emulation, "-m", "4G"),
                *("-smp", os.environ.get("ISERD_LAB_CPUS", "2")),
                *("-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"),
                *("-kernel", image / "vmlinuz", "-initrd", image / "initramfs.cpio"),
                *("-append", f"{kernel_line} {self.kernel_arguments}"),
                *("-monitor", f"unix:{self.monitor},server=on,wait=off"),
                *("-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"),
                *("-virtfs", f"local,path={self.shared},mount_tag=share,security_model=none"),
                *cards,
                *self.qemu_options,
            ],
            name="console",
        )
        wait_until(self._agent_listens, "the guest to boot", 400)
        # Sockets of the last guest keep asking for its address, and a look-up that is about to give up
        # would take the first connection with it.
        host.run("ip neighbour flush nud incomplete; ip neighbour flush nud failed")

    def _agent_listens(self):
        assert self._qemu.running, self._qemu.describe()
        return "agent is listening" in self.console()

    def halt(self):
        self._cleanup.close()
        self._qemu = None
        self.fabrics = ()


class Guest(Machine):
    """One test's view of the guest. Afterwards the guest is as it was, but for `rdma`."""

    addresses = tuple(f"10.0.{subnet}.15" for subnet in SUBNETS)
    host_addresses = tuple(f"10.0.{subnet}.2" for subnet in SUBNETS)
    address, address6 = addresses[0], "fd00:2::15"
    host_address, host_address6 = host_addresses[0], "fd00:2::2"

    def __init__(self, lab, shared, cleanup):
        super().__init__(shared, cleanup)
        lab.boot()
        self._lab = lab
        self._console_start = len(lab.console())
        self.scratch = Path("/dev/shm")
        cleanup.push(self._reset)

    def _start(self, job):
        return _GuestProcess(job, self._lab)

    def console(self):
        """The kernel's warnings and errors since this test began."""
        return self._lab.console()[self._console_start :]

    def halt(self):
        """For a test that changes the guest beyond repair. The next one boots another."""
        self._lab.halt()

    def rdma(self, *fabrics):
        """Puts "rxe" or "siw" on eth0, and a second one on eth1. Devices are named like rxe0, siw1.

        Devices already in place stay; call `rdma()` first to remove them.
        """
        if fabrics == self._lab.fabrics:
            return
        script = """
            for device in /sys/class/infiniband/*; do
                [[ ! -e $device ]] || rdma link delete "${device##*/}"
            done
        """
        for card, fabric in enumerate(fabrics):
            script += f"rdma link add {fabric}{card} type {fabric} netdev eth{card}\n"
        self._lab.fabrics = None
        self.run(script, name="rdma")
        self._lab.fabrics = fabrics

    def link(self, card, *, up):
        """Cuts or restores eth0 or eth1 at the host's end, silently, like a dead switch port."""
        command = ["ip", "link", "set", f"lab{SUBNETS[card]}"]
        subprocess.run([*command, "up" if up else "down"], check=True)
        if not up:
            self.cleanup.callback(subprocess.run, [*command, "up"], check=True)

    def _reset(self, failed_cleanup, *_):
        console = self.console()
        (self.shared / "console.log").write_text(console)
        fault = re.search(f".*({KERNEL_FAULT})", console)
        # A kernel that has warned may lock up later, in the next test.
        if failed_cleanup or fault:
            self._lab.halt()
        elif self._lab.running:
            listing = "rdma resource show cm_id" if self._lab.fabrics else ""
            ids = self.run(f"rm -rf /dev/shm/*; dmesg -c >&2; {listing}", name="dmesg").out
            if re.search(LEAKED_BY_LIO, ids, re.MULTILINE):
                self._lab.halt()
        assert not fault, f"the guest's kernel reported a fault:\n{console[fault.start() :][:4000]}"
