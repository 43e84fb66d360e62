"""A guest that boots Debian 12 from a disk of its own, with systemd, udev, lvm2, mdadm and cryptsetup."""

import subprocess
import time

from .lab import CHEAP_EMULATION, SCRIPTS, Guest, Lab, Unavailable


class System(Lab):
    """Its disk keeps what is written, from one boot to the next. No other guest may run meanwhile."""

    kernel_arguments = "LAB_SYSTEM=1 net.ifnames=0 systemd.journald.forward_to_console=1"

    def __init__(self, shared, disk):
        super().__init__(shared, CHEAP_EMULATION)
        self.qemu_options = ("-drive", f"file={disk},if=virtio,cache=unsafe")
        # A boot starts hundreds of programs, which is quickest on one CPU.
        self.qemu_options += ("-smp", "1")

    @staticmethod
    def new_disk(path, base=None):
        """Makes a disk that starts as a copy of `base`, or of the lab's own."""
        check = [SCRIPTS / "prepare-system", "--check"]
        found = subprocess.run(check, capture_output=True, text=True, check=False)
        if found.returncode != 0:
            raise Unavailable("the guest's disk is not built: run tests/lab/prepare-system")
        backing = ("-b", base, "-F", "qcow2") if base else ("-b", found.stdout.strip(), "-F", "raw")
        subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", *backing, path], check=True)
        return path

    def start(self, shared, cleanup):
        """Boots it, and returns it as a machine."""
        guest = Guest(self, shared, cleanup)
        cleanup.callback(self.halt)
        guest.run("systemctl is-system-running --wait || systemctl --failed", timeout=600)
        return guest

    def power_off(self, guest, timeout, meanwhile=lambda: None):
        """Returns how many seconds that took, and what the console showed."""
        shown, began = len(self.console()), time.monotonic()
        guest.spawn("systemctl poweroff")
        meanwhile()
        self._qemu.wait(timeout)
        seconds, console = time.monotonic() - began, self.console()[shown:]
        self.halt()
        assert "Power down" in console, console
        return seconds, console
