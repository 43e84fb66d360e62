"""Runs iserd: its daemon and its one-shot commands."""

import contextlib
import json
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import nbd

from . import INITIATOR, ROOT, KiB, wait_until
from .machine import Host

BINARY = Path(os.environ.get("ISERD") or ROOT / "target/debug/iserd").resolve()
CRASH = r"Sanitizer|runtime error:|panicked at"
# For a test that waits for the end of a quarantine after a crash. That runs from the daemon's start, and
# is logged only if the export has come up before it ends, so it must outlast a start on a busy machine.
SHORT_QUARANTINE = "5s"


def iserd(machine, *arguments, check=True, timeout=120, binary=BINARY):
    """Runs one command of iserd to its end."""
    process = machine.run([binary, *arguments], check=False, timeout=timeout)
    assert not process.lines(CRASH), process.describe()
    assert not check or process.status == 0, process.describe()
    return process


@dataclass(frozen=True)
class Chap:
    """CHAP credentials. With a target user and secret, they are mutual."""

    user: str = "initiator-user"
    secret: str = "initiator-secret-1"
    target_user: str | None = None
    target_secret: str | None = None

    def config(self):
        return {key: value for key, value in vars(self).items() if value is not None}

    def flags(self, machine):
        flags = []
        for prefix, user, secret in (
            ("", self.user, self.secret),
            ("target-", self.target_user, self.target_secret),
        ):
            if user:
                path = machine.shared / machine.unique("secret")
                path.touch(0o600)
                path.write_text(secret)
                flags += [f"--{prefix}user", user, f"--{prefix}secret-file", path]
        return flags


ONE_WAY = Chap()
MUTUAL = Chap(target_user="target-user", target_secret="target-secret-22")


def discover(machine, portal, chap=None):
    """The targets that `iserd discover --json` lists."""
    flags = ["--json", "--initiator-name", INITIATOR, *(chap.flags(machine) if chap else [])]
    return json.loads(iserd(machine, "discover", portal, *flags).out)["targets"]


def toml_value(value):
    if isinstance(value, Chap):
        value = value.config()
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


def table(header, **keys):
    """TOML text, as in `table("[[target]]", name=...)`. A key whose value is None is left out."""
    lines = [f"{key} = {toml_value(value)}" for key, value in keys.items() if value is not None]
    return "\n".join([header, *lines, ""])


def export(name, *paths, **keys):
    return table("[[export]]", name=name, paths=paths, **keys)


class Daemon:
    """`iserd run` on `sections` of TOML, with a state folder, sockets and a name of its own.

    At the end of the test it must still be running, and must exit with 0 on SIGTERM, unless the
    test has called `stop` or `kill`. A sanitizer's report or a panic always fails the test.
    """

    def __init__(
        self,
        machine,
        *sections,
        listen=(),
        top=None,
        initiator=None,
        nbd_keys=None,
        prefix=(),
        cleanup=None,
        binary=BINARY,
    ):
        self.machine = machine
        # A stack of its own, so that after a restart it still outlives what has come to rest on it.
        self._cleanup = (cleanup or machine.cleanup).enter_context(contextlib.ExitStack())
        name = machine.unique("iserd")
        self.state_dir = machine.scratch / f"{name}.state"
        self.control = machine.scratch / f"{name}.control"
        self.socket = machine.scratch / f"{name}.nbd"
        self.config = machine.shared / f"{name}.toml"
        self._preamble = table("", **{"state_dir": self.state_dir, "control": self.control, **(top or {})})
        self._preamble += table("[nbd]", listen=[f"unix:{self.socket}", *listen], **(nbd_keys or {}))
        self.initiator = {"name": INITIATOR, **(initiator or {})}  # the keys of its section, if any
        self._prefix = prefix
        self.binary = binary  # each start and command looks it up
        self.stopped = True
        self.configure(*sections)
        self.start()

    def configure(self, *sections):
        """Rewrites the config file."""
        self.config.touch(0o600)
        initiator = table("[initiator]", **self.initiator) if self.initiator else ""
        self.config.write_text(self._preamble + initiator + "".join(sections))

    def command(self, *arguments, check=True):
        """Runs a command of iserd that talks to this daemon."""
        return iserd(self.machine, *arguments, "--config", self.config, check=check, binary=self.binary)

    def status(self):
        return json.loads(self.command("status", "--json", check=False).out)

    def is_healthy(self):
        return self.status()["healthy"]

    def reload(self, *sections, check=True):
        self.configure(*sections)
        return self.command("reload", check=check)

    def start(self):
        command = [*self._prefix, self.binary, "run", "--config", self.config]
        self.process = self.machine.spawn(command, name="iserd", cleanup=self._cleanup)
        self.stopped = False
        self._cleanup.callback(self._finish)
        self.wait_log(r"\bready\b", timeout=60)

    def stop(self, number=signal.SIGTERM):
        """Sends a signal and returns the exit status."""
        assert self.process.running, self.process.describe()
        self.stopped = True
        self.process.signal(number)
        status = self.process.wait(60)
        assert not self.lines(CRASH), self.process.describe()
        return status

    def kill(self):
        self.stop(signal.SIGKILL)

    def _finish(self):
        if not self.stopped:
            assert self.stop() == 0, self.process.describe()

    @property
    def log(self):
        self._await_log_thread()
        return self.process.log

    def lines(self, pattern):
        self._await_log_thread()
        return self.process.lines(pattern)

    def _await_log_thread(self):
        """The daemon may answer a peer before its log thread has written an earlier line.

        That thread sleeps only when it has nothing to write. A guest's threads are not seen from here.
        """
        if isinstance(self.machine, Host) and self.process.running:
            wait_until(lambda: not _is_at_work(self.process.pid, "iserd-log"), "the log to be written")

    def wait_log(self, pattern, count=1, timeout=30):
        return self.process.wait_log(pattern, count, timeout)

    def wait_up(self, name, count=1):
        """Waits until the export has come up `count` times, and returns its NBD URI."""
        self.wait_log(self._up(name), count, timeout=60)
        return self.uri(name)

    def is_up(self, name):
        return bool(self.lines(self._up(name)))

    @staticmethod
    def _up(name):
        return rf"^(?=.*export is up).*(?<![\w-]){re.escape(name)}(?![\w-])"

    def footprint(self):
        """The number of open descriptors, and the resident memory in bytes."""
        proc = f"/proc/{self.process.pid}"
        found = self.machine.run(f"open=({proc}/fd/*); echo ${{#open[@]}}; grep VmRSS {proc}/status")
        descriptors, _, resident, _ = found.out.split()
        return int(descriptors), int(resident) * KiB

    def reactors(self):
        """The fields of each reactor thread's `status` in /proc, in the order of the reactors."""
        # Idle threads end at any time, also between the shell's listing and their turn.
        found = self.machine.run(f"cat /proc/{self.process.pid}/task/*/status", check=False)
        threads = [dict(re.findall(r"(\w+):\t(.*)", text)) for text in re.split(r"(?m)^(?=Name:)", found.out)]
        reactors = [each for each in threads if each.get("Name", "").startswith("iserd-io")]
        assert reactors, found.describe()
        return sorted(reactors, key=lambda each: int(each["Name"].removeprefix("iserd-io")))

    def uri(self, name):
        return f"nbd+unix:///{name}?socket={self.socket}"

    def connect(self, name, *contexts):
        """A libnbd handle on an export of a daemon on the host. It checks nothing before sending."""
        handle = nbd.NBD()
        handle.set_strict_mode(0)
        for context in contexts:
            handle.add_meta_context(context)
        handle.connect_uri(self.wait_up(name))
        self.machine.cleanup.callback(_disconnect, handle)
        return handle

    def read(self, name, length=512):
        """The start of an export, under any of its names; None if it does not open."""
        handle = nbd.NBD()
        try:
            handle.connect_uri(self.uri(name))
        except nbd.Error:
            return None
        data = handle.pread(length, 0)
        handle.shutdown()
        return bytes(data)

    def paths(self):
        """Each export's name, with the addresses of its paths."""
        return {each["name"]: [path["url"] for path in each["paths"]] for each in self.status()["exports"]}

    def try_connect(self, name):
        with contextlib.suppress(nbd.Error):
            return self.connect(name)
        return None


def _is_at_work(pid, thread_name):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            stat = Path(f"/proc/{pid}/task/{thread}/stat").read_text()
            if f"({thread_name})" in stat:
                return stat.rpartition(") ")[2][0] in "RD"
    return False


def _disconnect(handle):
    with contextlib.suppress(nbd.Error):
        handle.aio_disconnect()


def finish(handle, cookie, timeout=60):
    """Waits for one of libnbd's asynchronous commands, and raises its error."""
    wait_until(lambda: is_done(handle, cookie), "an NBD reply", timeout)


def is_done(handle, cookie):
    if handle.aio_in_flight():
        handle.poll(20)
    return handle.aio_command_completed(cookie)


def start_write(handle, data, offset):
    return handle.aio_pwrite(nbd.Buffer.from_bytearray(bytearray(data)), offset)
