"""The recipe "Give a VM its disk": a QEMU without privilege, started by hand or by libvirt."""

import os
import shlex
import shutil
import signal
import subprocess

import pytest
from harness import MiB, pattern, recipes, scaled
from harness.boot_sector import SECTOR, BootedSector, boot_sector
from harness.daemon import Daemon, export
from harness.lab import SCRIPTS
from harness.served import Served

AS_NOBODY = "setpriv --reuid nobody --regid nogroup --clear-groups --pdeathsig KILL"

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a VM as another user")


def start_by_hand(host, command, _disk, serial):
    host.spawn(f"exec {AS_NOBODY} {command.strip()} -serial null -serial unix:{serial}", name="qemu")


def start_with_libvirt(host, _command, disk, serial):
    """virsh runs libvirt's driver in its own process, so this needs no daemon."""
    found = subprocess.run(
        [SCRIPTS / "prepare-libvirt", "--check"], capture_output=True, text=True, check=False
    )
    if found.returncode != 0:
        pytest.skip("libvirt is not unpacked: run tests/lab/prepare-libvirt")
    home = host.scratch / "libvirt"
    (home / "etc").mkdir(parents=True)
    (home / "etc/qemu.conf").write_text('stdio_handler = "file"\n')
    (home / "vm1.xml").write_text(f"""
        <domain type='qemu'>
          <name>vm1</name> <memory unit='MiB'>64</memory> <os><type arch='x86_64'>hvm</type></os>
          <devices>
            {disk}
            <serial type='null'/>
            <serial type='unix'><source mode='connect' path='{serial}'/></serial>
          </devices>
        </domain>""")
    for folder in (home, home / "etc"):
        shutil.chown(folder, "nobody")
    script = f"""
        mount -t overlay -o lowerdir={found.stdout.strip()}/usr:/usr overlay /usr
        mount -t proc proc /proc
        {AS_NOBODY} env -i HOME={home} PATH=/usr/bin \\
            virsh -c 'qemu:///embed?root={home}' 'create --validate {home}/vm1.xml'
        echo started >&2
        sleep infinity"""
    # QEMU leaves its process group, and ends with this namespace.
    command = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "bash", "-ec", script]
    host.spawn(command, name="libvirt").wait_log("started", timeout=120)


@pytest.mark.parametrize("start", [start_by_hand, start_with_libvirt])
def test_a_vm_boots_from_its_socket_outlasts_restarts_and_reaches_no_other_disk(host, start):
    target = Served(host)
    disk, _ = target.add(1, MiB), target.add(2, MiB)
    disk.path.write_bytes(boot_sector(host).ljust(MiB, b"\0"))
    Daemon(host, str(target))
    host.scratch.chmod(0o755)
    own, neighbours = host.scratch / "vm1.sock", host.scratch / "vm2.sock"
    neighbour = export("vm2", target.url(lun=2), socket={"path": neighbours, "owner": "daemon"})
    daemon = Daemon(host, neighbour)
    examples = {
        "iser://192.0.2.1/iqn.2026-01.com.example:store/1": target.url(),
        "/run/iserd/vm1.sock": own,
        "libvirt-qemu": "nobody",
        "iserd reload": shlex.join(map(str, [daemon.binary, "reload", "--config", daemon.config])),
        "-m 1G": "-m 64M",
    }
    config, reload, command, xml = recipes.blocks("Give a VM its disk", examples)
    daemon.configure(neighbour, config)
    host.run(reload)
    with BootedSector.expected(host) as vm:
        start(host, command, xml, vm.path)

    for seed, number in enumerate([signal.SIGTERM, signal.SIGKILL] * scaled(1, 5)):
        daemon.stop(number)
        with disk.path.open("r+b") as file:
            os.pwrite(file.fileno(), pattern(SECTOR, seed), SECTOR)
        vm.start_copy()
        daemon.start()
        assert vm.finish_copy() == pattern(SECTOR, seed) == disk.read(2 * SECTOR, SECTOR)

    daemon.wait_up("vm2")
    for socket, cause in [
        (own, 'there is no export named "vm2"'),
        (neighbours, "Permission denied"),
        (daemon.socket, "Permission denied"),
    ]:
        other = command.replace("export=vm1", "export=vm2").replace(str(own), str(socket))
        refused = host.run(f"exec {AS_NOBODY} {other}", check=False, timeout=60)
        assert refused.status == 1 and cause in refused.log, refused.describe()
