"""Daemons that serve RBD images, alone or as the gateways of one target."""

import contextlib
import signal

from . import TARGET, wait_until
from .daemon import Daemon
from .kernel import OpenIscsi
from .multipath import multipath_tools, start_multipathd, wait_for_paths
from .raw import Raw
from .recipes import blocks
from .served import Served
from .srp import GUID, srp_url


class Gateway(Served):
    """A target with the RBD `stores` as its LUNs from 1 on, and the daemon that serves it."""

    def __init__(self, host, *stores, schemes=("iscsi",), top=None, lun_keys=None, **keys):
        super().__init__(host, *schemes, **{"allow": ["*"], "srp_guid": f"0x{GUID}", **keys})
        self.luns = {lun: {"rbd": store, **(lun_keys or {})} for lun, store in enumerate(stores, 1)}
        self.daemon = Daemon(host, str(self), top=top)

    def path(self, lun=1, via=None):
        if self.schemes[0].startswith("srp"):
            return srp_url(self, lun, via)
        return self.url(lun=lun).replace(
            self.authority, f"{via.address}:{via.port}" if via else self.authority
        )

    def reload(self):
        self.daemon.reload(str(self))

    def lun(self, lun=1):
        """Its part of `iserd status`."""
        return next(each for each in self.daemon.status()["targets"][0]["luns"] if each["lun"] == lun)

    def role(self, lun=1):
        """None unless the LUN is up."""
        status = self.lun(lun)
        return status["gateway"]["role"] if status["state"] == "up" else None

    def wait_role(self, role, lun=1):
        wait_until(lambda: self.role(lun) == role, f"LUN {lun} to be in the role {role}", 90)
        return self

    def wait_problem(self, text, lun=1):
        def is_reported():
            return any(text in it["message"] and not it["until"] for it in self.lun(lun)["problems"])

        wait_until(is_reported, f"{text!r} in the status", 60)

    def login(self, **keys):
        """A raw initiator, with its unit attentions still to come."""
        return Raw(self.machine, self, **keys).login(luns=())

    @contextlib.contextmanager
    def frozen(self):
        self.daemon.process.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.daemon.process.signal(signal.SIGCONT)


def pair(host, *stores, **keys):
    """Two gateways. The first owns every LUN."""
    luns, gateways = range(1, len(stores) + 1), []
    for group, role in ((1, "owner"), (2, "standby")):
        gateways.append(Gateway(host, *stores, portal_group=group, **keys))
        for lun in luns:
            gateways[-1].wait_role(role, lun)
    return gateways


def log_in_with_multipath(guest, gateways):
    """Linux's initiator, with the manual's multipath.conf and Debian's iscsid.conf. Returns the device."""
    iscsi = OpenIscsi(guest, "tcp")
    (settings,) = blocks("Hosts with dm-multipath", page="ceph.md")
    start_multipathd(guest, multipath_tools(), settings + "defaults {\nfind_multipaths no\n}")
    for gateway in gateways:
        iscsi.login(f"{gateway.address}:{gateway.port}", TARGET)
    wait_for_paths(guest, len(gateways))
    return guest.run("readlink -e /dev/dm-*").out.strip()
