"""`attach` on [[discover]]: block devices of the guest that come and go with their LUNs."""

import pytest
from harness import SOAK, MiB, pattern, wait_until
from harness.attached import FRONTENDS, load_drivers
from harness.daemon import Daemon, export, table
from harness.served import Served


class Site:
    def __init__(self, host, guest, luns):
        self.guest = guest
        self.target = Served(host, address=guest.host_address)
        self.disks = {lun: self.target.add(lun, lun * MiB) for lun in luns}
        self.server = Daemon(host, str(self.target))
        load_drivers(guest)

    def discover(self, **keys):
        return table("[[discover]]", portal=self.target.portal(), **keys)

    def name(self, lun):
        return f"{self.target.name}/{lun}"

    def link(self, lun):
        return f"/dev/iserd/{self.target.name}%2F{lun}"

    def wait_for_devices(self, *luns):
        """Exactly these, each with its LUN's size and no second device."""
        expected = "".join(f"{self.link(lun)}\n" for lun in sorted(luns, key=str))
        wait_until(
            lambda: self.guest.run("compgen -G '/dev/iserd/*' | sort || true").out == expected, expected, 90
        )
        sizes = self.guest.run("cat /sys/block/{nbd,ublkb}*/size 2>/dev/null || true").out.split()
        assert sorted(int(size) * 512 for size in sizes if size != "0") == [lun * MiB for lun in sorted(luns)]

    def serve(self, *luns):
        self.serve_as({lun: lun for lun in luns})

    def serve_as(self, disks):
        """A reload is noticed only at the next scan, and a restart at once."""
        self.target.luns = {lun: {"path": self.disks[disk].path} for lun, disk in disks.items()}
        self.server.reload(str(self.target))
        if not SOAK:
            self.server.stop()
            self.server.start()


def test_devices_follow_the_luns_and_outlast_restarts(host, guest):
    site = Site(host, guest, [1, 2, 3, 4])
    site.serve(1, 2, 4)
    # LUN 4 is a VM's disk.
    sections = site.discover(attach=True, hold="1s"), export("vm", site.target.url(lun=4))
    daemon = Daemon(guest, *sections)
    site.wait_for_devices(1, 2)
    site.serve(1, 2, 3, 4)
    site.wait_for_devices(1, 2, 3)

    (host.shared / "data").write_bytes(pattern(4096))
    write = f"dd if={host.shared}/data of={site.link(1)} oflag=direct bs=4096"
    holder = guest.spawn(f"exec 3<{site.link(1)}; echo holding >&2; exec sleep 600")
    holder.wait_log("holding")
    daemon.kill()
    writer = guest.spawn(write)
    daemon.start()
    assert writer.wait() == 0 and site.disks[1].read(0, 4096) == pattern(4096)
    daemon.wait_log("export is attached again", 3, timeout=60)

    # A detach lasts until the next reload, although discovery goes on.
    daemon.command("detach", site.name(3))
    site.serve(3, 4)
    site.wait_for_devices(1)
    wait_until(lambda: site.name(2) not in daemon.paths(), "the unused export to go")
    assert guest.run(write, check=False).status == 1
    site.serve(1, 2, 3, 4)
    site.wait_for_devices(1, 2)
    wait_until(lambda: guest.run(write, check=False).status == 0, "the open device to work again")

    refused = daemon.reload(site.discover(hold="1s"), sections[1], check=False)
    assert refused.status == 1 and "is open in" in refused.log
    daemon.reload(*sections)
    site.wait_for_devices(1, 2, 3)
    holder.kill()
    daemon.reload(site.discover(hold="1s"), sections[1])
    assert guest.run("ls -A /dev/iserd").out == ""


def test_a_new_disk_under_an_old_number_gets_a_new_device(host, guest):
    site = Site(host, guest, [1, 2])
    site.serve(1)
    daemon = Daemon(guest, site.discover(attach=True, hold="1s"))
    site.wait_for_devices(1)
    site.serve_as({1: 2})

    def sizes():
        return [each["size"] for each in daemon.status()["exports"] if each["device"] and each["healthy"]]

    wait_until(lambda: sizes() == [2 * MiB] and daemon.is_healthy(), "only the new disk's device", 90)


@pytest.mark.soak
@pytest.mark.parametrize("frontend", FRONTENDS)
def test_many_devices_appear_together(host, guest, frontend):
    luns = range(1, 25)
    site = Site(host, guest, luns)
    daemon = Daemon(guest, site.discover(attach=True, frontend=frontend))
    site.wait_for_devices(*luns)
    assert not daemon.lines("cannot attach")
    daemon.stop()
    daemon.start()
    daemon.wait_log("export is attached again", len(luns), timeout=120)
    site.wait_for_devices(*luns)
