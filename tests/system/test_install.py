"""iserd as users get it. Each case is a release build, so `make test` leaves them to `make test-install`."""

import os
import re

import pytest
from harness import ROOT, pattern, wait_until
from harness.ceph import USER, Ceph
from harness.package import build_deb, cargo
from harness.raw import GOOD, Raw
from harness.served import Served

pytestmark = pytest.mark.install

BUILD_TIME = 1800
# Shared, so that the dependencies are built once.
BUILDS = ROOT / "build/install"


@pytest.mark.parametrize("source", ["checkout", "crate", "git"])
def test_cargo_install(host, source):
    origin = "--offline --path ."
    if source == "git":
        # This namespace reaches no registry, and offline cargo would not clone either.
        cargo(host, f"vendor --frozen {host.scratch}/vendor >{host.scratch}/vendor.toml")
        origin = f"--config {host.scratch}/vendor.toml --git file://{ROOT}"
    elif source == "crate":
        cargo(host, f"package --offline --allow-dirty --no-verify -p iserd --target-dir {host.scratch}")
        host.run("mkdir crate; tar -xf package/iserd-*.crate -C crate --strip-components=1")
        origin = f"--offline --path {host.scratch}/crate"
    cargo(host, f"install --locked {origin} --root {host.scratch} --target-dir {BUILDS}", BUILD_TIME)
    assert "verified" in host.run("bin/iserd demo --once").out


class Systemd:
    """systemd as process 1 of a namespace in the guest, which is rebooted after the test."""

    def __init__(self, guest):
        self.guest = guest
        guest.cleanup.callback(guest.halt)
        boot = """mount -t tmpfs tmpfs /run; mount -t cgroup2 none /sys/fs/cgroup; mount --make-rshared /
            ln -sf /dev/null /etc/systemd/system/systemd-tmpfiles-setup.service  # it would sweep /tmp
            ln -sf /dev/null /etc/systemd/network/99-default.link  # udev would rename the cards
            container=lab exec /lib/systemd/systemd --unit=basic.target"""
        self.process = guest.spawn(["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", boot])
        children = f"cat /proc/{self.process.pid}/task/*/children"
        self.pid = int(wait_until(lambda: guest.run(children).out, "systemd to start"))
        ready = "systemctl is-active basic.target"
        wait_until(lambda: self.run(ready, check=False).status == 0, "systemd to boot", 240)

    def run(self, script, check=True):
        shell = ["bash", "-euo", "pipefail", "-c", f'sudo() {{ "$@"; }}\n{script}']
        return self.guest.run(
            ["nsenter", "-t", self.pid, "--pid", "--mount", *shell], check=check, timeout=600
        )


def test_the_package_under_systemd_as_the_manual_has_it(host, guest):
    package = build_deb(host, ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release")
    guest.rdma()
    system = Systemd(guest)
    # The host's files may forbid starting services, and indexing its man pages takes minutes here.
    system.run(f"rm -f /usr/sbin/policy-rc.d /var/lib/man-db/auto-update; dpkg --install {package}")
    assert "verified" in system.run("iserd demo --once").out
    assert "name=iserd" in system.run("nbdkit iserd --dump-plugin").out

    page = (ROOT / "docs/getting-started.md").read_text().replace("192.0.2.1", guest.address)
    for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        print(system.run(block).out)

    system.run(f"mount /dev/iserd/data /mnt/data; dpkg --install {package}; grep hello /mnt/data/greeting")
    assert "unmount it first" in system.run("dpkg --remove iserd", check=False).log
    system.run("echo unsynced >/mnt/data/last; systemctl --no-block poweroff")
    system.process.wait(120)
    guest.run("e2fsck -fn /var/lib/iserd/disk.img")
    assert guest.run("debugfs -R 'cat last' /var/lib/iserd/disk.img").out == "unsynced\n"


def test_cephs_library_works_within_the_units_restrictions(host, guest):
    package = build_deb(host, ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release")
    ceph, target = Ceph(host, guest.host_address), Served(guest, allow=["*"])
    # Where Ceph looks by default.
    target.luns[1] = {"rbd": {"image": ceph.image(), "user": USER}}
    system = Systemd(guest)
    system.run(f"""rm -f /usr/sbin/policy-rc.d /var/lib/man-db/auto-update; dpkg --install {package}
        printf '[global]\\nmon_host = v2:{ceph.address}:{ceph.port}\\n' >/etc/ceph/ceph.conf
        echo '{ceph.keyring.read_text()}' >/etc/ceph/ceph.client.{USER}.keyring
        echo '{target}' >/etc/iserd/iserd.toml
        systemctl restart iserd; iserd status --wait 300s""")
    data = pattern(4096)
    assert Raw(host, target).login().write(0, data).status == GOOD
    assert ceph.export(target.luns[1]["rbd"]["image"], host).read(0, len(data)) == data
