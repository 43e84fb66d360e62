"""Loop devices in the guest."""

from . import MiB


def loop_devices(guest, *sector_sizes, size=16 * MiB):
    """A device and its file for each sector size."""
    files = [guest.scratch / guest.unique("disk") for _ in sector_sizes]
    script = f"modprobe loop; truncate -s {size} {' '.join(map(str, files))}\n"
    for file, sector_size in zip(files, sector_sizes, strict=True):
        script += f"losetup --find --show --sector-size {sector_size} {file}\n"
    devices = guest.run(script).out.split()
    guest.cleanup.callback(guest.run, ["losetup", "--detach", *devices])
    return list(zip(devices, files, strict=True))
