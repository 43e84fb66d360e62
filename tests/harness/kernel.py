"""The guest kernel's clients: open-iscsi, ib_srp, nbd-client, ext4 and XFS. Each is undone after the test."""

import random
import shlex

from . import INITIATOR, MiB

# Prints the disk that appears under the sysfs pattern $1. No udev runs, and none is needed.
WAIT_FOR_DISK = """
wait_for_disk() {
    local found
    for _ in {1..300}; do
        if found=$(compgen -G "$1") && [[ -b /dev/${found##*/} ]]; then
            echo "/dev/${found##*/}"
            return
        fi
        sleep 0.1
    done
    echo "no disk at $1" >&2
    return 1
}
"""


class OpenIscsi:
    """The kernel's iSCSI and iSER initiator. `transport` is tcp or iser; a portal is ADDRESS:PORT."""

    def __init__(self, guest, transport, name=INITIATOR):
        self.guest = guest
        self.interface = {"tcp": "default", "iser": "iser"}[transport]
        guest.run(f"""
            modprobe -a sd_mod sg iscsi_tcp ib_iser
            rm -rf /etc/iscsi /var/lib/iscsi
            mkdir -p /etc/iscsi
            echo InitiatorName={name} >/etc/iscsi/initiatorname.iscsi
            echo 'node.session.initial_login_retry_max = 1' >/etc/iscsi/iscsid.conf""")
        guest.spawn(["iscsid", "--foreground"])
        guest.run("until grep -q ISCSIADM_ABSTRACT /proc/net/unix; do sleep 0.05; done")
        guest.cleanup.callback(self.logout)

    @staticmethod
    def _settings(prefix, chap):
        if not chap:
            return {}
        settings = {"authmethod": "CHAP", "username": chap.user, "password": chap.secret}
        if chap.target_user:
            settings |= {"username_in": chap.target_user, "password_in": chap.target_secret}
        return {f"{prefix}.auth.{key}": value for key, value in settings.items()}

    @staticmethod
    def _record(record, settings):
        script = f"{record} -o new >/dev/null\n"
        if settings:
            pairs = (word for key, value in settings.items() for word in ("-n", key, "-v", str(value)))
            script += f"{record} -o update {shlex.join(pairs)}\n"
        return script

    def discover(self, portal, chap=None):
        """The names of the targets behind a portal."""
        record = f"iscsiadm -m discoverydb -t sendtargets -p '{portal}' -I {self.interface}"
        script = self._record(record, self._settings("discovery.sendtargets", chap))
        found = self.guest.run(f"{script}{record} --discover -o nonpersistent", name="iscsiadm")
        return [line.split()[1] for line in found.out.splitlines()]

    def login(self, portal, target, lun=1, chap=None, settings=None):
        """Returns the LUN's block device. `settings` are keys of iscsid.conf."""
        record = f"iscsiadm -m node -T {target} -p '{portal}' -I {self.interface}"
        script = self._record(record, self._settings("node.session", chap) | (settings or {}))
        script += f"""{record} --login >&2
            session=$(grep -lx {target} /sys/class/iscsi_session/*/targetname | sort -V | tail -1)
            wait_for_disk "${{session%/*}}/device/target*/*:{lun}/block/*"
        """
        return self.guest.run(WAIT_FOR_DISK + script, name="iscsiadm").out.strip()

    def logout(self):
        no_sessions = 21
        result = self.guest.run(["iscsiadm", "-m", "session", "--logout"], check=False)
        assert result.status in (0, no_sessions), result.describe()


def srp_port_id(guest):
    """The initiator port ID that `srp_login` presents."""
    gid = guest.run("cat /sys/class/infiniband/*0/ports/1/gids/0").out.strip().replace(":", "")
    return f"0x{gid[16:]:0>32}"


def srp_login(guest, portal, guid, lun=1, options=""):
    """Logs ib_srp in and returns the LUN's block device. `options` is like ",ch_count=2"."""
    guest.cleanup.callback(
        guest.run,
        'for port in /sys/class/srp_remote_ports/*; do [[ ! -e $port ]] || echo 1 >"$port/delete"; done\n'
        "while compgen -G '/sys/class/srp_remote_ports/*'; do sleep 0.1; done",
    )
    guid = guid.removeprefix("0x")
    script = f"""
        modprobe -a sd_mod sg ib_srp
        adapter=(/sys/class/infiniband_srp/*0-1)
        echo 'id_ext={guid},ioc_guid={guid},dest={portal}{options}' >"$adapter/add_target"
        wait_for_disk '/sys/class/srp_host/host*/device/target*/*:{lun}/block/*'
    """
    return guest.run(WAIT_FOR_DISK + script, name="srp").out.strip()


def nbd_attach(guest, daemon, name, *options, device="/dev/nbd0"):
    """Attaches an export of a daemon in the guest with nbd-client, and returns the device."""
    daemon.wait_up(name)
    attach = shlex.join(["nbd-client", "-unix", str(daemon.socket), device, "-N", name, *map(str, options)])
    guest.run(f"modprobe nbd nbds_max=4; {attach}", name="nbd-client")
    guest.cleanup.callback(guest.run, ["nbd-client", "-d", device], check=False)
    return device


def _mount_new(guest, device, mkfs, mount):
    folder = guest.unique("/run/mount")
    guest.run(f"test -b {device}; {mkfs} {device}; mkdir {folder}; {mount} {device} {folder}", name="mkfs")
    guest.cleanup.callback(guest.run, f"! mountpoint -q {folder} || umount {folder}")
    return folder


def mount_new_ext4(guest, device):
    """Makes a file system on the device and returns where it is mounted."""
    return _mount_new(guest, device, "mkfs.ext4 -q -F", "mount -t ext4 -o errors=remount-ro")


def mount_new_xfs(guest, device):
    """The same for XFS, which needs 300 MiB."""
    return _mount_new(guest, device, "mkfs.xfs -q -f", "mount -t xfs")


def ext4_round_trip(guest, device, disk):
    """Makes, fills and unmounts ext4; then the target's own file must be sound and hold the same bytes.

    `disk` has the `machine` and `path` of that file.
    """
    folder = mount_new_ext4(guest, device)
    source = guest.shared / guest.unique("files")
    source.mkdir()
    generator = random.Random(1)
    for number, size in enumerate([0, 1, 511, 4096, 70_001, 6 * MiB + 3, *range(100, 40_000, 2_500)]):
        (source / f"file{number}").write_bytes(generator.randbytes(size))
    guest.run(f"cp -r {source} {folder}/files; umount {folder}", name="fill")

    copy = disk.machine.scratch / guest.unique("copy")
    disk.machine.run(
        f"""e2fsck -fn {disk.path}
        mkdir {copy}
        debugfs -R 'rdump files {copy}' {disk.path}
        diff -r {source} {copy}/files""",
        name="e2fsck",
    )
