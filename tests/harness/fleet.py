"""Volumes that are made, exported and removed by command."""

import subprocess

from . import INITIATOR, TARGET
from .daemon import Daemon
from .machine import authority, free_port


class Fleet:
    """A daemon that serves and one that exports, both with empty configs.

    Their state folders are on a real disk, so that a record takes as long as it does for users.
    """

    def __init__(self, host):
        self.host = host
        self.portal = f"iser+tcp://{authority(host.address, free_port())}"
        self.server, self.client = (
            Daemon(host, top={"state_dir": host.shared / host.unique("state")}) for _ in range(2)
        )

    @staticmethod
    def run(daemon, *arguments, check=True):
        """Like `Daemon.command`, without the shell and the files that would take longer than the command."""
        command = [daemon.binary, *map(str, arguments), "--config", daemon.config]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert not check or done.returncode == 0, done
        return done

    def add_target(self, name=TARGET):
        self.run(self.server, "target", "add", name, "--listen", self.portal, "--wait", "60s")
        self.run(self.server, "target", "allow", name, INITIATOR)

    def store(self, name):
        return self.host.scratch / f"{name}.img"

    def add_volume(self, name, lun, target=TARGET, size="1MiB"):
        store = ["--path", self.store(name), "--size", size]
        self.run(self.server, "lun", "add", target, lun, *store, "--wait", "60s")
        self.run(self.client, "export", "add", name, f"{self.portal}/{target}/{lun}", "--wait", "60s")

    def remove_volume(self, name, lun, target=TARGET):
        self.run(self.client, "export", "remove", name)
        self.run(self.server, "lun", "remove", target, lun)
