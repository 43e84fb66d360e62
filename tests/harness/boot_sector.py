"""Builds boot_sector.s, and talks to a machine that has booted it."""

import contextlib
import socket

from . import ROOT

SECTOR = 512


def boot_sector(host):
    binary = host.shared / host.unique("sector")
    host.run(f"""as --32 {ROOT}/tests/harness/boot_sector.s -o {binary}.o
        ld -m elf_i386 -Ttext=0x7c00 --oformat=binary {binary}.o -o {binary}""")
    return binary.read_bytes()


class BootedSector:
    """The other end of the machine's second serial port, which is the Unix socket `path`."""

    @classmethod
    @contextlib.contextmanager
    def expected(cls, host):
        """Start the machine within this. It ends once the sector runs."""
        self = cls()
        self.path = host.scratch / host.unique("serial")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(120)
            listener.bind(str(self.path))
            self.path.chmod(0o666)
            listener.listen()
            yield self
            port = host.cleanup.enter_context(listener.accept()[0])
        port.settimeout(120)
        self._port = host.cleanup.enter_context(port.makefile("rwb"))
        assert self._port.read(1) == b">", "the machine did not boot from its disk"

    def start_copy(self):
        """Has the machine copy sector 1 to sector 2."""
        self._port.write(b"c")
        self._port.flush()

    def finish_copy(self):
        """Returns what the machine read."""
        assert self._port.read(1) == b"+", "the machine has lost its disk"
        return self._port.read(SECTOR)

    def copy(self):
        self.start_copy()
        return self.finish_copy()
