"""Exports as block devices of the guest, and how they outlast the daemon."""

import signal

import pytest
from harness import MiB, fio, kernel, pattern, scaled, wait_until
from harness.attached import FRONTENDS, LINK, SYSFS, Site
from harness.daemon import export

each_frontend = pytest.mark.parametrize("frontend", FRONTENDS)


@pytest.mark.sanitized
@pytest.mark.parametrize(("fabric", "durability"), [("siw", "target"), (None, "replay")])
def test_a_mount_outlasts_restarts_and_its_device_grows(host, guest, fabric, durability):
    site = Site(host, guest, fabric, attach=True, durability=durability)
    folder = kernel.mount_new_ext4(guest, LINK)
    options = ["--bssplit=4k/60:64k/40", "--fsync=16", "--ioengine=libaio", "--direct=1"]
    with fio.Load(guest, f"{folder}/file", *options, size=8 * MiB, depth=8) as load:
        for number in [signal.SIGKILL, signal.SIGTERM] * scaled(1, 5):
            site.restart(number)
            site.daemon.wait_log("export is attached again", timeout=60)
            load.wait_progress()
            uncovered = durability == "replay" and number == signal.SIGKILL
            assert bool(site.daemon.lines("no longer covered by replay")) == uncovered

        site.target.luns[1]["size"] = 96 * MiB
        site.server.reload(str(site.target))
        site.daemon.wait_log(r"/dev/nbd\d+ has grown", timeout=60)
        assert site.size() == 96 * MiB
        load.wait_progress()
    guest.run(["umount", folder])
    site.daemon.command("detach", "data")
    host.run(["e2fsck", "-fn", site.disk.path])
    assert "I/O error" not in guest.console() and "EXT4-fs error" not in guest.console()


@each_frontend
def test_attach_and_detach(host, guest, frontend):
    site = Site(host, guest, lun={"block_size": 4096}, frontend=frontend)
    daemon = site.daemon
    assert [daemon.command("attach", "data").out for _ in range(2)] == [f"{LINK}\n"] * 2
    node, block, request = guest.run(f"readlink {LINK}; blockdev --getss --getmaxsect {LINK}").out.split()
    assert node.startswith(f"/dev/{frontend}") and (int(block), site.size()) == (4096, 64 * MiB)
    assert int(request) * 512 == {"nbd": MiB // 2, "ublk": MiB}[frontend]
    device = site.device()
    assert bool(device.pop("notes")) == (frontend == "ublk") and device.pop("frontend") == frontend
    assert device.pop("healthy") and device.pop("problems") == []
    assert device == {"node": node, "link": LINK, "state": "up", "last_error": None}

    folder = kernel.mount_new_ext4(guest, LINK)
    for refused in (daemon.command("detach", "data", check=False), daemon.reload(check=False)):
        assert refused.status == 1 and f"{node} is mounted on {folder}" in refused.log
    guest.run(f"echo kept >{folder}/file; umount {folder}")
    holder = guest.spawn(f"exec 3<{LINK}; echo holding >&2; exec sleep 600")
    holder.wait_log("holding")
    assert "is open in process" in daemon.command("detach", "data", check=False).log
    holder.kill()

    daemon.command("detach", "data")
    guest.run(f"test ! -L {LINK}")
    assert host.run(["debugfs", "-R", "cat file", site.disk.path]).out == "kept\n"


@each_frontend
def test_a_device_is_taken_back_only_for_the_same_disk(host, guest, frontend):
    site = Site(host, guest, attach=True, frontend=frontend)
    original, data = site.target.luns[1], guest.shared / "data"
    data.write_bytes(pattern(4096))
    assert site.daemon.stop() == 0
    write = guest.spawn(["dd", f"if={data}", f"of={LINK}", "bs=4k", "oflag=direct"])

    other = site.target.add()
    site.server.reload(str(site.target))
    site.daemon.start()
    site.daemon.wait_log("belongs to another disk", timeout=60)
    assert not site.daemon.status()["healthy"] and write.running and other.allocated() == 0

    site.target.luns[1] = original
    site.server.reload(str(site.target))
    assert write.wait() == 0 and site.disk.read(0, 4096) == pattern(4096)


OUTAGES = [(signal.SIGKILL, fault) for fault in ("refusing", "missing", "silent", "another disk")]
OUTAGES += [(signal.SIGTERM, "refusing")]


@pytest.mark.parametrize(
    ("frontend", "number", "fault"),
    scaled(
        [("nbd", *OUTAGES[0]), ("nbd", *OUTAGES[1]), ("ublk", *OUTAGES[0])],
        [(frontend, *outage) for frontend in FRONTENDS for outage in OUTAGES],
    ),
)
def test_after_a_restart_requests_fail_when_hold_ends(host, guest, frontend, number, fault):
    keys = {"attach": True, "frontend": frontend, "hold": "2s", "quarantine": "1s", "path_timeout": "60s"}
    site = Site(host, guest, proxied=True, **keys)
    original, in_flight = site.target.luns[1], f"{SYSFS}/inflight"
    guest.run(f"dd if={LINK} of=/dev/null count=1 iflag=direct")
    site.proxy.stall()
    requests = [
        guest.spawn(f"dd if={LINK} of=/dev/null skip=99 count=1 iflag=direct"),
        guest.spawn(f"dd if=/dev/urandom of={LINK} count=1 oflag=direct"),
    ]
    guest.run(f"until [[ $(xargs <{in_flight}) == '1 1' ]]; do sleep 0.05; done")
    site.daemon.stop(number)
    if number == signal.SIGTERM:
        # With no daemon, only the requests that the kernel has taken back ever time out.
        guest.run(f"until [[ $(xargs <{in_flight}) != '1 1' ]]; do sleep 0.05; done")
    if fault != "silent":
        site.proxy.down()
        site.proxy.resume()
    if fault == "missing":
        site.daemon.configure()
    if fault == "another disk":
        other = site.target.add()
        site.server.reload(str(site.target))
        site.proxy.up()
    site.daemon.start()

    assert all(request.wait() == 1 and request.lines("Input/output error") for request in requests)
    assert guest.run(["sync", LINK], check=False).lines("Input/output error")
    device = site.device()
    assert device["state"] == "down" and device["last_error"]

    if fault == "another disk":
        assert other.allocated() == 0
        site.target.luns[1] = original
        site.server.reload(str(site.target))
    elif fault == "silent":
        site.proxy.resume()
    else:
        site.proxy.up()
    site.daemon.reload(export("data", site.url, **keys))
    site.daemon.wait_log("export is attached again", timeout=90)
    guest.run(f"echo back | dd of={LINK} conv=sync,fsync oflag=direct")
    assert site.disk.read(0, 5) == b"back\n"


@each_frontend
def test_an_opener_that_the_daemon_cannot_see_keeps_its_device(host, guest, frontend):
    keys = {"attach": True, "frontend": frontend}
    site = Site(host, guest, prefix=["setpriv", "--bounding-set", "-sys_ptrace"], **keys)
    site.target.add(2)
    site.server.reload(str(site.target))
    both = export("another", site.target.url(lun=2), **keys), export("data", site.url, **keys)
    site.daemon.reload(*both)
    holder = guest.spawn(f"exec 3<{LINK}; echo holding >&2; exec sleep 600")
    holder.wait_log("holding")
    for refused in (site.daemon.command("detach", "data", check=False), site.daemon.reload(check=False)):
        assert refused.status == 1 and f"is open in process {holder.pid} (sleep)" in refused.log
    wait_until(lambda: site.daemon.status()["healthy"], "the other device to return")

    # The refusals have left nothing that acts on the last close.
    holder.kill()
    guest.run(
        f"for link in {LINK} /dev/iserd/another; do dd if=$link of=/dev/null count=1 iflag=direct; done"
    )
    assert not site.daemon.lines("attached again")
    site.daemon.reload()
    assert guest.run("ls -A /dev/iserd; cat /sys/block/nbd*/backend || true").out == ""


@each_frontend
def test_a_reload_attaches_and_detaches(host, guest, frontend):
    keys = {"read_only": True, "frontend": frontend}
    site = Site(host, guest, **keys)
    site.daemon.reload(export("data", site.url, attach=True, **keys))
    wait_until(lambda: site.daemon.status()["healthy"], "the device")
    assert guest.run(["blockdev", "--getro", LINK]).out == "1\n"
    site.daemon.reload(export("data", site.url, **keys))
    guest.run(f"test ! -L {LINK}")
