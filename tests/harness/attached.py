"""An export as a block device of the guest."""

import signal

from .daemon import BINARY, Daemon, export
from .proxy import Proxy
from .served import Served

LINK = "/dev/iserd/data"
SYSFS = f"/sys/block/$(basename $(readlink {LINK}))"
FRONTENDS = ("nbd", "ublk")


def load_drivers(guest):
    """Call it before the daemon starts. Devices that the daemon leaves are removed after the test."""
    guest.run("modprobe nbd nbds_max=4; modprobe ublk_drv")
    remove = f"[[ ! -b $link ]] || {BINARY} disconnect-device $(readlink $link)"
    guest.cleanup.callback(guest.run, f"for link in /dev/iserd/*; do {remove}; done")


class Site:
    """A target on the host, and a daemon in the guest that has its LUN as the export "data".

    `sections` are further parts of that daemon's config, and `keys` are the export's.
    """

    def __init__(self, host, guest, fabric=None, lun=None, proxied=False, prefix=(), sections=(), **keys):
        self.guest = guest
        self.target = Served(host, "iser+tcp", address=guest.host_address)
        self.disk = self.target.add(**(lun or {}))
        self.server = Daemon(host, str(self.target))
        if fabric:
            guest.rdma(fabric)
        self.url = self.target.url("iser" if fabric else None)
        if proxied:
            self.proxy = Proxy(host, self.target, guest.host_address)
            self.url = self.url.replace(f":{self.target.port}/", f":{self.proxy.port}/")
        load_drivers(guest)
        self.daemon = Daemon(guest, *sections, export("data", self.url, **keys), prefix=prefix)
        self.daemon.wait_log("export is attached" if keys.get("attach") else "export is up", timeout=60)

    def size(self):
        return int(self.guest.run(["blockdev", "--getsize64", LINK]).out)

    def device(self):
        return self.daemon.status()["exports"][0]["device"]

    def restart(self, number):
        status = self.daemon.stop(number)
        assert status == (0 if number == signal.SIGTERM else 128 + number), self.daemon.log
        self.daemon.start()
