"""Stores that are not plain blocks from end to end: disk images, and odd sizes."""

import os

from harness import MiB, pattern, scsi
from harness.raw import GOOD

# A format's name in the refusal, and how qemu-img makes one.
IMAGES = [
    ("qcow2", "qcow2"),
    ("qcow2", "qcow2 -o compat=0.10"),
    ("qcow", "qcow"),
    ("QED", "qed"),
    ("VMDK", "vmdk"),
    ("VMDK", "vmdk -o subformat=streamOptimized"),
    ("VMDK", "vmdk -o subformat=monolithicFlat"),
    ("VHDX", "vhdx"),
    ("VDI", "vdi"),
    ("VHD", "vpc"),
    ("VHD", "vpc -o subformat=fixed"),
    ("Parallels", "parallels"),
]


def create_image(host, path, options="qcow2"):
    host.run(f"qemu-img create -f {options} {path} 1M")


def test_an_image_is_refused_and_untouched_unless_it_is_declared_raw(bench, host):
    paths = [bench.target.add(lun, 64 * MiB).path for lun in range(1, len(IMAGES) + 1)]
    for path, (_, options) in zip(paths, IMAGES, strict=True):
        create_image(host, path, options)

    def condition():
        return [(path.stat().st_mtime_ns, path.read_bytes()) for path in paths]

    before = condition()
    # A refusal does not make the store a known one.
    for _ in range(2):
        peer = bench.restart(luns=())
        assert peer.luns() == []
    for lun, (name, _) in zip(bench.daemon.status()["targets"][0]["luns"], IMAGES, strict=True):
        assert f"is a {name} image" in lun["last_error"] and 'format = "raw"' in lun["last_error"]
    assert condition() == before

    bench.luns[1]["format"] = "raw"
    bench.daemon.reload(str(bench.target))
    assert peer.luns() == [1] and scsi.is_ready(peer) and peer.read(0, 512) == before[0][1][:512]

    bench.luns[2]["format"] = "qcow2"
    assert "cannot serve the format" in bench.daemon.reload(str(bench.target), check=False).log


def test_a_known_store_stays_served_but_an_image_in_its_place_does_not(bench, host):
    create_image(host, image := host.scratch / "image")
    header = image.read_bytes()[:4096]
    peer = bench.restart()
    assert peer.write(0, header).status == GOOD
    bench.luns[1]["size"] = 2 * MiB
    assert bench.restart().read(0, 4096) == header

    bench.path.write_bytes(image.read_bytes())
    assert bench.restart(luns=()).luns() == [] and "qcow2 image" in bench.lun()["last_error"]
    image.replace(bench.path)
    assert bench.restart(luns=()).luns() == [] and "qcow2 image" in bench.lun()["last_error"]


def test_with_a_serial_number_a_restored_copy_is_the_known_store(bench, host):
    bench.luns[1]["serial"] = "fixed"
    bench.restart()
    create_image(host, copy := host.scratch / "copy")
    os.truncate(copy, MiB)
    copy.replace(bench.path)
    assert bench.restart().read(0, 512).startswith(b"QFI")


def test_an_empty_file_that_becomes_an_image_is_refused(bench, host):
    del bench.luns[1]["size"]
    bench.path.touch()
    bench.restart(luns=())
    bench.daemon.kill()
    create_image(host, bench.path)
    bench.daemon.start()
    assert "qcow2 image" in bench.lun()["last_error"]


def test_a_size_that_differs_from_the_stores_draws_one_warning(bench):
    bench.path.write_bytes(pattern(2 * MiB))
    bench.luns[2] = {"path": bench.host.disk(MiB + 512), "block_size": 4096}
    exact = bench.target.add(3, MiB).path
    peer = bench.restart(luns=(1, 2))
    assert (scsi.capacity(peer, 1), scsi.capacity(peer, 2)) == (2 * MiB, MiB)
    bench.daemon.wait_log("LUN 1: `size` never shrinks a LUN, so 2 MiB")
    bench.daemon.wait_log("LUN 2: the last 512 bytes of its store are left out")
    assert not bench.daemon.lines("LUN 3:")

    os.truncate(exact, 2 * MiB)
    bench.daemon.wait_log("LUN 3: only the first 1 MiB of its store are served")
    assert len(bench.daemon.lines(r"LUN \d:")) == 3 and bench.daemon.status()["healthy"]
