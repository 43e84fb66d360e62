"""istgt, the userspace target of FreeNAS and the ancestor of SPDK's: iSCSI on TCP."""

from pathlib import Path

from . import wait_until
from .machine import authority, free_port
from .peer import Peer

DISCOVERY_GROUP = 9999


def _section(name, *lines):
    return "\n  ".join([f"[{name}]", *lines]) + "\n"


def _method(chap):
    if not chap:
        return "None"
    return "CHAP Mutual" if chap.target_user else "CHAP"


def _account(group, chap):
    words = " ".join(f'"{word}"' for word in chap.config().values())
    return _section(f"AuthGroup{group}", f"Auth {words}")


class Istgt(Peer):
    """On the host. Each target needs a LUN 0, and its `parameters` are lines of istgt's config.

    Leave QueueDepth above 0: without a queue, two of its threads write to the socket at once.
    """

    def __init__(self, machine):
        super().__init__(machine, "iscsi")

    def _config(self, folder):
        text = _section(
            "Global",
            f"PidFile {folder}/pid",
            f"AuthFile {folder}/auth.conf",
            f"MediaDirectory {folder}",
            f"DiscoveryAuthMethod {_method(self.discovery_chap)}",
            f"DiscoveryAuthGroup AuthGroup{DISCOVERY_GROUP}",
            # As in the sample config, from which sites start.
            "FirstBurstLength 262144",
            "MaxBurstLength 1048576",
            "MaxRecvDataSegmentLength 262144",
        )
        text += _section(
            "UnitControl",
            "AuthMethod None",
            f"Portal UC1 {authority(self.address, free_port())}",
            f"Netmask {self.address}",
        )
        text += _section("PortalGroup1", f"Portal DA1 {authority(self.address, self.port)}")
        text += _section("InitiatorGroup1", "InitiatorName ALL", "Netmask 127.0.0.0/8")
        for number, (name, target) in enumerate(self.targets.items(), 1):
            lines = [f"{key} {value}" for key, value in target.parameters.items()]
            for lun, disk in target.luns.items():
                lines += [f"LUN{lun} Storage {disk.path} {disk.size}"]
                lines += [f"LUN{lun} Option Serial {disk.path.name}"]
            text += _section(
                f"LogicalUnit{number}",
                f"TargetName {name}",
                "Mapping PortalGroup1 InitiatorGroup1",
                f"AuthMethod {_method(target.chap)}",
                f"AuthGroup AuthGroup{number}",
                "UnitType Disk",
                f"BlockLength {target.luns[0].block_size}",
                *lines,
            )
        return text

    def _accounts(self):
        groups = dict(enumerate((target.chap for target in self.targets.values()), 1))
        groups[DISCOVERY_GROUP] = self.discovery_chap
        return "".join(_account(group, chap) for group, chap in groups.items() if chap)

    def _start(self, script):
        folder = self.machine.shared / self.machine.unique("istgt")
        folder.mkdir()
        (folder / "istgt.conf").write_text(self._config(folder))
        (folder / "auth.conf").write_text(self._accounts())
        self.machine.run(script)
        self.process = self.machine.spawn(["istgt", "-D", "-c", folder / "istgt.conf"], cleanup=self._cleanup)
        wait_until(self._listens, "istgt to listen")

    def _listens(self):
        assert self.process.running, self.process.describe()
        # A trial connection would keep it busy for a second.
        return f":{self.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()

    def _stop(self):
        self.process.kill()
