"""Hosts that share one LUN, each a daemon with a name of its own and the fence agent."""

import errno
import hashlib
import json
import shlex

import pytest

import nbd

from . import wait_until
from .daemon import BINARY, Daemon, export
from .proxy import Proxy

SRP_SOURCES = ("127.0.0.10", "127.0.0.11")


def port_ids(number):
    """Those of a node's two paths."""
    own = number.to_bytes(16)
    derived = hashlib.sha256(own + SRP_SOURCES[1].encode()).digest()[:8] + own[8:]
    return [f"0x{each.hex()}" for each in (own, derived)]


def agent(host):
    """fence_iserd, as the package links it."""
    link = host.scratch / "fence_iserd"
    if not link.is_symlink():
        link.symlink_to(BINARY)
    return link


def run_agent(host, **options):
    """As Pacemaker runs it, with the options on standard input."""
    lines = "".join(f"{name}={value}\n" for name, value in options.items())
    return host.run(f"printf %s {shlex.quote(lines)} | {agent(host)}", check=False, name="agent")


class Node(Daemon):
    """Host `number`, with that key. Its export "data" has a path through each of `proxies`.

    `url` gives the LUN's URL through a proxy. With `paths`, only so many of them are configured at first.
    """

    def __init__(self, host, peer, number, url=None, paths=2, proxy=Proxy, **keys):
        self.key, self.keys = hex(number), keys
        self.proxies = [proxy(host, peer), proxy(host, peer)]
        self.urls = [(url or peer.url)(via=each) for each in self.proxies]
        if self.urls[0].startswith("srp"):
            # An SRP target keeps one session for each port ID, and a second source to one portal has its own.
            self.urls = [{"url": self.urls[0], "source": source} for source in SRP_SOURCES]
        initiator = {"name": f"iqn.2026-01.test.lab:node{number}", "srp_port_id": port_ids(number)[0]}
        super().__init__(host, self.section(paths), initiator=initiator)
        self.wait_paths()

    def section(self, paths=2, **keys):
        return export("data", *self.urls[:paths], **{**self.keys, **keys})

    def reservation(self, action, *arguments):
        return json.loads(self.command("reservation", action, "data", *arguments, "--json").out)

    def refusal(self, action, *arguments):
        """The error of a reservation command that must fail."""
        process = self.command("reservation", action, "data", *arguments, check=False)
        assert process.status == 1, process.describe()
        return process.log

    def registrations(self):
        """How often each key is on the LUN."""
        return {each["key"]: each["registrations"] for each in self.reservation("show")["keys"]}

    def agent(self, action, node):
        return run_agent(self.machine, action=action, port=node.key, exports="data", config=self.config)

    def export_status(self):
        return self.status()["exports"][0]

    def wait_paths(self, *down):
        """Waits until just the paths with these indices are down, and the others work on every queue."""

        def is_so():
            paths = self.export_status()["paths"]
            return all(
                path["state"] == "down" if at in down else path["healthy"] for at, path in enumerate(paths)
            )

        wait_until(is_so, f"just the paths {down} to be down")

    def wait_fenced(self):
        """Returns the message with which `status` explains that."""

        def message():
            problems = self.export_status()["problems"]
            return next((each["message"] for each in problems if each["cause"] == "fenced"), None)

        return wait_until(message, "the host to be fenced")

    def clients(self):
        """One for each queue."""
        self.wait_up("data")
        return [self.connect("data") for _ in range(self.keys.get("queues", 1))]

    def write(self, data, offset=0):
        for client in self.clients():
            client.pwrite(data, offset)
            client.flush()
            client.shutdown()

    def expect_refused_writes(self):
        for client in self.clients():
            with pytest.raises(nbd.Error) as failure:
                client.pwrite(b"late" * 1024, 0)
            assert failure.value.errnum == errno.EPERM
            client.shutdown()
