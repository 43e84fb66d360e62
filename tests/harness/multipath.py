"""dm-multipath in the guest, with multipathd and the part of udev that it needs."""

import subprocess
from pathlib import Path

from .lab import SCRIPTS

# multipathd takes a path's identity from udev. Debian's other rules would only add reads of their own.
UDEV_RULE = 'KERNEL=="sd*", IMPORT{program}="scsi_id --export --whitelisted -d $devnode"'


def multipath_tools():
    """The folder of multipathd's files, and targetcli's. Outside a test's namespace it may download them."""
    return Path(subprocess.check_output([SCRIPTS / "prepare-multipath"], text=True).strip())


def start_multipathd(guest, tools, config):
    """Call this after `OpenIscsi`, and before its logins. `config` is the text of multipath.conf."""
    guest.run(f"""
        modprobe -a dm_service_time scsi_dh_alua
        cp -a {tools}/etc {tools}/usr /
        cp /etc/debian-iscsid.conf /etc/iscsi/iscsid.conf
        rm -rf /etc/multipath /etc/udev/rules.d
        echo '{config}' >/etc/multipath.conf
        cd /usr/lib/udev/rules.d
        find . -type f ! -name 55-dm.rules ! -name 95-dm-notify.rules -delete
        echo '{UDEV_RULE}' >60-scsi-id.rules""")
    guest.cleanup.callback(guest.run, "rm -rf /run/udev /etc/multipath /etc/multipath.conf")
    # The agent's children ignore SIGCHLD, and udev could then not wait for its own.
    guest.spawn(["env", "--default-signal=CHLD", "systemd-udevd"], name="udevd")
    guest.run("until udevadm control --ping 2>/dev/null; do sleep 0.1; done")
    multipathd = guest.spawn("exec multipathd -d >&2", name="multipathd")
    multipathd.wait_log("start up")
    # Nothing may wait for a path when the sessions end, and no map may stay.
    guest.cleanup.callback(guest.run, "multipathd disablequeueing maps; multipath -F", check=False)


def prepare_targetcli(guest, tools):
    """Call this after `start_multipathd`. It gives the guest a system bus of its own."""
    config = guest.shared / "bus.conf"
    config.write_text("""<busconfig>
        <listen>unix:path=/run/dbus/system_bus_socket</listen>
        <policy context="default"><allow send_destination="*"/><allow receive_sender="*"/></policy>
        </busconfig>""")
    guest.run(f"mkdir -p /run/dbus; ln -sfn {tools}/opt/targetcli /opt/targetcli")
    guest.cleanup.callback(guest.run, "rm -r /run/dbus")
    bus = guest.spawn(f"exec dbus-daemon --nofork --print-address=2 --config-file={config}", name="dbus")
    bus.wait_log("guid=")


def wait_for_paths(guest, count):
    """Waits until all maps together have `count` active paths."""
    guest.run(f"""
        until (($(dmsetup status --target multipath | grep -oE ':[0-9]+ A ' | wc -l) == {count})); do
            sleep 0.5
        done""")
