"""iserd, and open-iscsi with dm-multipath, side by side in the lab's guest.

Each stack has a target of LIO to itself, with two LUNs on RAM disks, and two paths through the host.
LUN 1 of both lies on one device-mapper device, so that a fault of the store hits both at one moment.
"""

import collections
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness import TARGET, MiB, wait_until
from harness.daemon import Daemon, export
from harness.kernel import OpenIscsi
from harness.lab import Guest
from harness.lio import LioBlock
from harness.machine import Host, authority
from harness.multipath import start_multipathd, wait_for_paths
from sick_path import SickPath

LUNS = (1, 2)
LUN_SIZE = 32 * MiB
SECTORS = LUN_SIZE // 512
STORE = "store"
# no_path_retry counts checks that are 5 s apart, so this is iserd's default `hold` of 120 s.
MULTIPATH_CONF = """
defaults {
    find_multipaths no
}
overrides {
    no_path_retry 24
}
"""

# Takes a RAM disk, and returns the segments that map it: each a count of sectors and a dm target.
Layout = Callable[[str], list[tuple[int, str]]]


def whole(target: str) -> Layout:
    """One dm target for the whole LUN. `{}` in it stands for the RAM disk."""
    return lambda disk: [(SECTORS, target.format(disk))]


HEALTHY = whole("linear {} 0")


@dataclass
class Stack:
    name: str
    target: str
    # The RAM disk behind each LUN, and the block device that an application uses.
    disks: dict[int, str]
    devices: dict[int, str] = field(default_factory=dict)
    paths: list[SickPath] = field(default_factory=list)

    def take_events(self) -> collections.Counter[str]:
        events = sum((path.events for path in self.paths), collections.Counter())
        for path in self.paths:
            path.events.clear()
        return events


class Stacks:
    def __init__(self, host: Host, guest: Guest, tools: Path) -> None:
        self.guest = guest
        # The most seconds that `map_store` has taken.
        self.slowest_change = 0.0
        self.ours = Stack("iserd", f"{TARGET}-iserd", {1: "/dev/ram0", 2: "/dev/ram1"})
        self.theirs = Stack("dm-multipath", f"{TARGET}-kernel", {1: "/dev/ram2", 2: "/dev/ram3"})
        self.both = (self.ours, self.theirs)
        lio = self._start_lio()
        for stack in self.both:
            portals = zip(lio.portals(stack.target), guest.host_addresses, strict=True)
            stack.paths = [SickPath(host, portal, address) for portal, address in portals]
        self._start_multipath(tools)
        self._start_iserd()

    def _table(self, layout: Layout) -> str:
        lines, start = [], 0
        for stack in self.both:
            for sectors, target in layout(stack.disks[1]):
                lines.append(f"{start} {sectors} {target}")
                start += sectors
        return "\n".join(lines)

    def _start_lio(self) -> LioBlock:
        lio = LioBlock(self.guest)
        script = f"""
            # A line on the emulated console for each I/O error would delay both stacks.
            dmesg --console-level crit
            modprobe brd rd_nr=4 rd_size={LUN_SIZE // 1024}
            modprobe -a dm_flakey dm_delay target_core_iblock
            create() {{ dmsetup create --noudevsync "$1" <<<"$2"; dmsetup mknodes "$1"; }}
            create {STORE} '{self._table(HEALTHY)}'
        """
        for number, stack in enumerate(self.both):
            below = {1: f"/dev/mapper/{STORE} {number * SECTORS}", 2: f"{stack.disks[2]} 0"}
            for lun in LUNS:
                disk = lio.add(stack.target, lun, size=LUN_SIZE)
                script += f"create {disk.path.name} '0 {SECTORS} linear {below[lun]}'\n"
        self.guest.run(script, name="stores")
        return lio.start()

    def _start_multipath(self, tools: Path) -> None:
        guest, stack = self.guest, self.theirs
        initiator = OpenIscsi(guest, "tcp")
        start_multipathd(guest, tools, MULTIPATH_CONF)
        disk, _ = (initiator.login(authority(path.address, path.port), stack.target) for path in stack.paths)
        self._wait_for_paths()
        found = guest.run(f"""
            address=$(basename "$(readlink /sys/block/{disk.removeprefix("/dev/")}/device)")
            for lun in {" ".join(map(str, LUNS))}; do
                ls /sys/class/scsi_device/${{address%:*}}:$lun/device/block/*/holders
            done""")
        stack.devices = {lun: f"/dev/{name}" for lun, name in zip(LUNS, found.out.split(), strict=True)}
        guest.run("multipath -ll; multipathd show config local; iscsiadm -m session -P 2", name="settings")

    def _wait_for_paths(self) -> None:
        wait_for_paths(self.guest, len(LUNS) * len(self.theirs.paths))

    def _start_iserd(self) -> None:
        stack = self.ours
        portals = [f"iscsi://{authority(path.address, path.port)}" for path in stack.paths]
        exports = (
            export(f"lun{lun}", *(f"{portal}/{stack.target}/{lun}" for portal in portals), attach=True)
            for lun in LUNS
        )
        self.guest.run(["modprobe", "nbd"])
        self.daemon = Daemon(self.guest, *exports)
        self.daemon.wait_log("export is attached", len(LUNS))
        stack.devices = {lun: f"/dev/iserd/lun{lun}" for lun in LUNS}

    def map_store(self, layout: Layout) -> float:
        """Gives LUN 1 another layout. Returns the guest's uptime from just before it took effect."""
        script = f"""dmsetup load {STORE} <<<'{self._table(layout)}'
            read -r uptime _ </proc/uptime
            dmsetup resume --noudevsync --nolockfs {STORE}
            echo $uptime"""
        began = time.monotonic()
        uptime = float(self.guest.run(script, name="dmsetup").out)
        self.slowest_change = max(self.slowest_change, time.monotonic() - began)
        return uptime

    def forget(self) -> None:
        """iserd avoids a path that was sick, and so would not meet the next fault. A restart ends that."""
        self.daemon.stop()
        self.daemon.start()
        self.daemon.wait_log("export is attached again", len(LUNS))

    def wait_ready(self) -> None:
        """Waits until both stacks have all their paths."""
        self._wait_for_paths()
        wait_until(self.daemon.is_healthy, "iserd's paths", 120)
