"""Where commands run. The host and the guest look alike, so every peer works on either."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from . import wait_until

# Below the ephemeral range and never used twice, so that nothing else in the namespace holds one.
_ports = itertools.count(20000)
_serials = itertools.count(1)


def free_port():
    return next(_ports)


def authority(address, port):
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


class Process:
    """A running command. Its files are `job` plus .sh, .out (stdout) and .log (stderr)."""

    pid: int

    def __init__(self, job):
        self.job = job
        self.status = None

    def _reap(self, timeout):
        """Returns the exit status as a shell reports it, or None if it is still running."""
        raise NotImplementedError

    def _signal(self, target, number):
        raise NotImplementedError

    @property
    def out(self):
        return self._read(".out")

    @property
    def log(self):
        return self._read(".log")

    @property
    def running(self):
        return self._poll(0) is None

    def _read(self, suffix):
        with contextlib.suppress(FileNotFoundError):
            return Path(f"{self.job}{suffix}").read_text(errors="replace")
        return ""

    def _poll(self, timeout):
        if self.status is None:
            self.status = self._reap(timeout)
        return self.status

    def describe(self):
        return f"{self.job.name} (status {self.status}):\n{self.out[-2000:]}{self.log[-4000:]}"

    def signal(self, number):
        if self.running:
            self._signal(self.pid, number)

    def wait(self, timeout=60):
        if self._poll(timeout) is None:
            raise TimeoutError(f"still running after {timeout} s: {self.describe()}")
        return self.status

    def kill(self):
        """Ends the command with all its children."""
        if self.running:
            self._signal(-self.pid, signal.SIGKILL)
            self.wait(30)

    def lines(self, pattern):
        """The lines of stderr that match a regular expression."""
        return [line for line in self.log.splitlines() if re.search(pattern, line)]

    def wait_log(self, pattern, count=1, timeout=30):
        """Waits until `count` lines of stderr match, and returns the last of them."""

        def found():
            ended = not self.running
            lines = self.lines(pattern)
            assert len(lines) >= count or not ended, f"ended without {pattern!r}: {self.describe()}"
            return lines[count - 1 : count]

        return wait_until(found, f"{pattern!r} from {self.job.name}", timeout)[0]


class Machine:
    """One test's view of a machine. Whatever the test starts is ended by `cleanup`, last first.

    `shared` is a folder that host and guest both see under the same path: for configs and logs.
    `scratch` is a folder in this machine's own memory: for disks and sockets.
    """

    address: str
    address6: str
    scratch: Path

    def __init__(self, shared, cleanup):
        self.shared = shared
        self.cleanup = cleanup

    def _start(self, job):
        raise NotImplementedError

    def unique(self, stem):
        return f"{stem}{next(_serials)}"

    def spawn(self, command, name=None, cleanup=None):
        """Starts a list of arguments, or a string of bash that stops at the first error."""
        if not isinstance(command, str):
            name = name or Path(command[0]).name
            command = "exec " + shlex.join(map(str, command))
        job = self.shared / self.unique(f"{name or 'script'}-")
        Path(f"{job}.sh").write_text(f"set -eo pipefail\ncd {self.scratch}\n{command}\n")
        process = self._start(job)
        (cleanup or self.cleanup).callback(process.kill)
        return process

    def run(self, command, *, check=True, timeout=120, name=None):
        """Runs a command to its end and returns the `Process`."""
        process = self.spawn(command, name)
        process.wait(timeout)
        assert not check or process.status == 0, process.describe()
        return process

    def disk(self, size):
        """A new sparse file."""
        path = self.scratch / self.unique("disk")
        self.run(["truncate", "-s", size, path])
        return path


class _HostProcess(Process):
    def __init__(self, job):
        super().__init__(job)
        with open(f"{job}.out", "wb") as out, open(f"{job}.log", "wb") as log:
            # The death signal leaves nothing behind when pytest itself is killed.
            self._child = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "bash", f"{job}.sh"],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._child.pid

    def _reap(self, timeout):
        try:
            status = self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        return status if status >= 0 else 128 - status

    def _signal(self, target, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(target, number)
        if number == signal.SIGSTOP:
            # The other threads run on until the one that takes the signal has had its turn.
            flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
            wait_until(lambda: os.waitid(os.P_PID, self.pid, flags), f"{self.job.name} to stop")


class Host(Machine):
    address = "127.0.0.1"
    address6 = "::1"

    def __init__(self, shared, cleanup):
        super().__init__(shared, cleanup)
        self.scratch = Path(tempfile.mkdtemp(prefix="iserd-", dir="/dev/shm"))
        cleanup.callback(shutil.rmtree, self.scratch)

    def _start(self, job):
        return _HostProcess(job)
