"""tgt, the userspace target: iSCSI on either machine, iSER in the guest on rxe."""

import shlex

from . import INITIATOR
from .machine import authority, free_port
from .peer import Peer


class Tgt(Peer):
    def __init__(self, machine, scheme="iscsi", address=None):
        super().__init__(machine, scheme, address)
        self._environment = f"export TGT_IPC_SOCKET={machine.scratch / machine.unique('tgt')}\n"
        self._tcp_port = self.port
        self.default_identities = False  # those are the same on every tgt
        if scheme == "iser":
            self.port = 3260  # tgt 1.0.85 refuses its own option for another port
            self._tcp_port = free_port()

    def admin(self, *arguments):
        """Runs tgtadm. Targets are numbered from 1, in the order of `add`."""
        return self.machine.run(self._environment + self._tgtadm(*arguments), name="tgtadm").out

    def admit_only(self, name, tid=1):
        """Replaces a running target's access list, until its restart. tgt compares names byte for byte."""
        self.admin("-m", "target", "-o", "unbind", "-t", tid, "-I", "ALL")
        self.admin("-m", "target", "-o", "bind", "-t", tid, "-Q", name)

    def _tgtadm(self, *arguments):
        return shlex.join(["tgtadm", "--lld", self.scheme, *map(str, arguments)]) + "\n"

    def _start(self, script):
        portal = authority(self.address, self._tcp_port)
        self.process = self.machine.spawn(
            f"{self._environment}exec tgtd -f --nr_iothreads 2 --iscsi portal={portal} --iser pool_sz_mb=128",
            name="tgtd",
            cleanup=self._cleanup,
        )
        script += self._environment
        script += "until tgtadm --op show --mode sys &>/dev/null; do\n"
        script += f"kill -0 {self.process.pid}; sleep 0.05\ndone\n"
        script += self._accounts()
        for tid, (name, target) in enumerate(self.targets.items(), 1):
            script += self._target(tid, name, target)
        self.machine.run(script, name="tgtadm")

    def _accounts(self):
        script, accounts = "", {}
        for chap in filter(None, [self.discovery_chap, *(target.chap for target in self.targets.values())]):
            accounts |= {chap.user: chap.secret, chap.target_user: chap.target_secret}
        for user, secret in accounts.items():
            if user:
                script += self._tgtadm("-m", "account", "-o", "new", "--user", user, "--password", secret)
        return script + self._bind(self.discovery_chap)

    def _bind(self, chap, *target):
        bind = ("-m", "account", "-o", "bind", *target, "--user")
        script = self._tgtadm(*bind, chap.user) if chap else ""
        if chap and chap.target_user:
            script += self._tgtadm(*bind, chap.target_user, "--outgoing")
        return script

    def _target(self, tid, name, target):
        script = self._tgtadm("-m", "target", "-o", "new", "-t", tid, "-T", name)
        for lun, disk in target.luns.items():
            unit = ("-m", "logicalunit", "-t", tid, "-l", lun)
            script += self._tgtadm(*unit, "-o", "new", "-b", disk.path, "--blocksize", disk.block_size)
            settings = f"thin_provisioning={disk.thin:d},readonly={disk.read_only:d}"
            if not self.default_identities:
                settings += f",scsi_id={disk.path.name},scsi_sn={disk.path.name}"
            script += self._tgtadm(*unit, "-o", "update", "-P", settings)
        for key, value in target.parameters.items():
            script += self._tgtadm("-m", "target", "-o", "update", "-t", tid, "-n", key, "-v", value)
        script += self._bind(target.chap, "-t", tid)
        script += self._tgtadm("-m", "target", "-o", "bind", "-t", tid, "-I", "ALL")
        if self.scheme == "iser":  # its iSER driver wants the name bound as well as the address
            script += self._tgtadm("-m", "target", "-o", "bind", "-t", tid, "-Q", INITIATOR)
        return script

    def _stop(self):
        self.process.kill()
