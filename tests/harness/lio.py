"""LIO, the target in the guest's kernel: iSCSI, iSER and SRP."""

import collections
import dataclasses
import shlex
from pathlib import Path

from . import INITIATOR
from .machine import authority, free_port
from .peer import Peer

ROOT = "/sys/kernel/config/target"
PRELUDE = f"""
shopt -s nullglob
if [[ ! -d {ROOT} ]]; then
    modprobe -a target_core_mod target_core_file iscsi_target_mod ib_isert
    mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
    read -r database <{ROOT}/dbroot
    mkdir -p "$database"/pr "$database"/alua {ROOT}/iscsi
fi
cd {ROOT}
"""


class _Script:
    """Commands for configfs. Starting a program is slow under emulation, so folders go in one call."""

    def __init__(self):
        self.folders = []
        self.lines = []

    def put(self, path, value):
        self.lines.append(f"printf %s {shlex.quote(str(value))} >{path}")

    def link(self, source, name):
        self.lines.append(f"busybox ln -s {ROOT}/{source} {name}")

    def __str__(self):
        return "\n".join([f"mkdir -p {' '.join(self.folders)}", *self.lines, ""])


class Lio(Peer):
    """`scheme` is iscsi, iser, or iser+tcp for iserd's way to the same iSER portal on siw.

    Call `guest.rdma` first for iSER. Only one Lio or LioSrp may run at a time.
    """

    _hba = "fileio_0"

    def __init__(self, guest, scheme, address=None):
        super().__init__(guest, scheme, address)
        self.addresses = [self.address]  # append for more portals in the same group
        self.initiators = [INITIATOR]  # those who may use a target with CHAP or a read-only LUN

    def _start(self, script):
        setup = _Script()
        for disk in self._disks():
            self._add_backstore(setup, disk)
        self._add_targets(setup)
        self.started = True  # so that half a set-up is taken down too
        self.machine.run(script + PRELUDE + str(setup), name="lio")

    def _backstore(self, disk):
        return f"core/{self._hba}/{disk.path.name}"

    def _control(self, disk):
        return f"fd_dev_name={disk.path},fd_dev_size={disk.size},fd_buffered_io=1"

    def portals(self, name):
        """The addresses and ports of one target."""
        return [(address, self.port) for address in self.addresses]

    def _add_backstore(self, setup, disk):
        store = self._backstore(disk)
        setup.folders.append(store)
        setup.put(f"{store}/control", self._control(disk))
        setup.put(f"{store}/enable", 1)
        setup.put(f"{store}/attrib/block_size", disk.block_size)
        setup.put(f"{store}/attrib/emulate_tpu", int(disk.thin))
        if self.vendor:
            setup.put(f"{store}/wwn/vendor_id", self.vendor)
        # The NAA identifier keeps only the serial number's hex digits.
        setup.put(f"{store}/wwn/vpd_unit_serial", disk.path.name.removeprefix("disk").zfill(25))

    def _add_targets(self, setup):
        groups = {name: f"iscsi/{name}/tpgt_1" for name in self.targets}
        portals = [
            f"'{group}/np/{authority(*portal)}'"
            for name, group in groups.items()
            for portal in self.portals(name)
        ]
        # LIO always opens a TCP listener, and siw needs that same port: park LIO's elsewhere.
        setup.lines.append(f"{'' if self.scheme == 'iscsi' else 'unshare -n '}mkdir {' '.join(portals)}")
        if self.scheme != "iscsi":
            for portal in portals:
                setup.put(f"{portal}/iser", 1)
        self._put_chap(setup, "iscsi/discovery_auth", self.discovery_chap)
        setup.put("iscsi/discovery_auth/enforce_discovery_auth", int(bool(self.discovery_chap)))
        for name, target in self.targets.items():
            self._add_group(setup, groups[name], target)

    def _add_group(self, setup, group, target):
        listed = target.chap or any(disk.read_only for disk in target.luns.values())
        acls = [f"{group}/acls/{name}" for name in self.initiators if listed]
        self._add_luns(setup, group, target, acls)
        for key, value in target.parameters.items():
            setup.put(f"{group}/param/{key}", value)
        for acl in acls:
            self._put_chap(setup, f"{acl}/auth", target.chap)
        setup.put(f"{group}/attrib/authentication", int(bool(target.chap)))
        setup.put(f"{group}/attrib/demo_mode_write_protect", 0)
        setup.put(f"{group}/attrib/generate_node_acls", int(not listed))
        setup.put(f"{group}/enable", 1)

    def _add_luns(self, setup, group, target, acls):
        for lun, disk in target.luns.items():
            setup.folders += [f"{group}/lun/lun_{lun}", *(f"{acl}/lun_{lun}" for acl in acls)]
            setup.link(self._backstore(disk), f"{group}/lun/lun_{lun}/disk")
            for acl in acls:
                setup.link(f"{group}/lun/lun_{lun}", f"{acl}/lun_{lun}/disk")
                setup.put(f"{acl}/lun_{lun}/write_protect", int(disk.read_only))

    @staticmethod
    def _put_chap(setup, folder, chap):
        if chap:
            setup.put(f"{folder}/userid", chap.user)
            setup.put(f"{folder}/password", chap.secret)
            setup.put(f"{folder}/userid_mutual", chap.target_user or "NULL")
            setup.put(f"{folder}/password_mutual", chap.target_secret or "NULL")

    def _stop(self):
        self.machine.run(
            f"""{PRELUDE}
            groups=(iscsi/iqn.*/tpgt_1 srpt/0x*/0x*)
            for group in "${{groups[@]}}"; do
                read -r enabled <"$group/enable"
                ((!enabled)) || echo 0 >"$group/enable"
            done
            shopt -s extglob
            links=(@(iscsi|srpt)/*/*/acls/*/lun_*/disk @(iscsi|srpt)/*/*/lun/lun_*/disk)
            ((!${{#links[@]}})) || rm "${{links[@]}}"
            rmdir @(iscsi|srpt)/*/*/acls/*/lun_* @(iscsi|srpt)/*/*/@(acls|lun|np)/* "${{groups[@]}}" \\
                iscsi/iqn.* srpt/0x* core/{self._hba}/disk*/alua/group* core/{self._hba}/disk*
            """,
            name="lio",
        )


class LioBlock(Lio):
    """iSCSI on block devices, with no page cache to hide their faults.

    The caller makes a device-mapper device at each disk's `path` before `start`. Each target has two
    portals of its own, because a login that waits for a store holds up every other login to its portal.
    """

    _hba = "iblock_0"

    def __init__(self, guest):
        super().__init__(guest, "iscsi")
        self._portals = collections.defaultdict(lambda: [(each, free_port()) for each in guest.addresses])

    def _disk(self, **disk):
        made = super()._disk(**{"thin": False, **disk})
        return dataclasses.replace(made, path=Path("/dev/mapper", made.path.name))

    def _control(self, disk):
        return f"udev_path={disk.path}"

    def portals(self, name):
        return self._portals[name]

    def start(self):
        self._start("")
        return self


class LioSrp(Lio):
    """The LUNs of the one target, over SRP on RDMA CM, for the initiator port IDs in `initiators`.

    On siw it takes IPv6 clients only: pass `guest.address6`.
    """

    def __init__(self, guest, scheme, initiators, address=None, card=0):
        super().__init__(guest, scheme, address)
        self.initiators = initiators
        found = guest.run(f"""{PRELUDE}
            modprobe ib_srpt
            mkdir -p srpt
            cat /sys/module/ib_srpt/parameters/srpt_service_guid \\
                /sys/class/infiniband/*{card}/ports/1/gids/0""")
        guid, gid = found.out.replace(":", "").split()
        self.guid = guid.removeprefix("0x")
        self.group = f"{ROOT}/srpt/0x{gid}/0x{gid}"

    def url(self, name=None, lun=1, via=None):
        return super().url(name or self.guid, lun, via)

    def _add_targets(self, setup):
        (target,) = self.targets.values()
        group = self.group.removeprefix(f"{ROOT}/")
        self._add_luns(setup, group, target, [f"{group}/acls/{name}" for name in self.initiators])
        setup.put("srpt/discovery_auth/rdma_cm_port", self.port)
        setup.put(f"{group}/enable", 1)

    def _stop(self):
        super()._stop()
        self.machine.run(f"echo 0 >{ROOT}/srpt/discovery_auth/rdma_cm_port")
