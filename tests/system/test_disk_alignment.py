"""With `direct = true`, a LUN works or is refused at once, also where statx gives no alignment."""

import pytest
from harness import ROOT, MiB, kernel, pattern, scsi
from harness.daemon import Daemon
from harness.loop import loop_devices
from harness.raw import GOOD, Raw, read10, write10
from harness.served import Served

# How each store is made, and its keys. In `closed` no file can be created.
STORES = {
    "new": ("", {"size": MiB}),
    "empty": ("touch $file", {"size": MiB}),
    "sparse": ("truncate -s 1M $file", {}),
    "reserved": ("fallocate -l 1M $file; cat $file >/dev/null", {}),
    "used": ("cp used $file", {}),
    "read-only": ("cp used $file", {"read_only": True}),
    "blank-read-only": ("truncate -s 1M $file", {"read_only": True}),
    "closed/sparse": ("truncate -s 1M $file", {}),
    "closed/used": ("cp used $file", {}),
}


def serve_without_statx(host, guest, luns):
    hider = host.shared / "hide_alignment"
    host.run(["gcc", ROOT / "tests/harness/hide_alignment.c", "-o", hider])
    target = Served(guest)
    target.luns = {lun: {**keys, "direct": True} for lun, keys in enumerate(luns, 1)}
    return target, Daemon(guest, str(target), prefix=[hider])


def use_one_block(peer, lun, keys):
    block = keys.get("block_size", 512)
    assert scsi.is_ready(peer, lun)
    if keys.get("read_only"):
        assert peer.run(read10(1, 1), block, lun).status == GOOD
    else:
        assert scsi.send(peer, write10(1, 1), pattern(block), lun).status == GOOD
        assert peer.run(read10(1, 1), block, lun).data == pattern(block)


@pytest.mark.parametrize("sector_size", [512, 4096])
def test_the_alignment_is_found_and_no_store_is_changed(host, guest, sector_size):
    (formatted, _), (device, _) = loop_devices(guest, sector_size, sector_size)
    folder = kernel.mount_new_ext4(guest, formatted)
    guest.run(
        f"mkdir {folder}/closed; truncate -s 1M used; echo data | dd of=used seek=1027 conv=notrunc\n"
        + "".join(f"file={folder}/{name}; {script or ':'}\n" for name, (script, _) in STORES.items())
        + f"chattr +i {folder}/closed; sync"
    )
    describe = (
        f"cd {folder}; ls -AR -I new; set -- $(find . -type f -size +0 ! -name new ! -name empty | sort)\n"
        "stat -c '%n %s %b' $@; cksum $@"
    )
    before = guest.run(describe).out
    luns = [{"path": device}, *({"path": f"{folder}/{name}", **keys} for name, (_, keys) in STORES.items())]
    target, daemon = serve_without_statx(host, guest, luns)
    if sector_size == 4096:
        for lun, keys in target.luns.items():
            daemon.wait_log(f"LUN {lun} is down.*units of 4096 bytes; set block_size = 4096")
            keys["block_size"] = 4096
        daemon.reload(str(target))
    daemon.wait_log("LUN .* serves", len(luns))
    assert guest.run(describe).out == before
    assert not daemon.lines("page cache")
    peer = Raw(host, target).login(luns=())
    for lun, keys in target.luns.items():
        use_one_block(peer, lun, keys)


def test_a_store_whose_alignment_nothing_tells_goes_through_the_page_cache(host, guest):
    ((device, _),) = loop_devices(guest, 4096)
    folder = kernel.mount_new_ext4(guest, device)
    # Without sysfs, the device behind a file system is as unknown as that of ZFS or FUSE.
    guest.run(f"""truncate -s 1M {folder}/blank; echo data >{folder}/used; truncate -s 1M {folder}/used
        mkdir {folder}/open; truncate -s 1M {folder}/open/blank
        chattr +i {folder}
        mount -t tmpfs none /sys/dev/block""")
    guest.cleanup.callback(guest.run, "umount /sys/dev/block")
    luns = [{"path": f"{folder}/{name}"} for name in ("blank", "used", "open/blank")]
    target, daemon = serve_without_statx(host, guest, luns)
    daemon.wait_log("blank is served through the page cache")
    daemon.wait_log("LUN [23] is down.*units of 4096 bytes", 2)
    use_one_block(Raw(host, target).login(), 1, luns[0])
