"""I/O allocates nothing, in either role and in either language."""

import ctypes
import itertools
import mmap

import pytest
from harness import ROOT, TARGET, MiB, wait_until
from harness.daemon import Daemon, export, table
from harness.machine import free_port

GUID = "0002c90300a1b2c4"
SIZES = (4096, 100, 65536, 600_000)
REQUESTS = 4096


class Counter(ctypes.Structure):
    """As in count_allocations.c."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("core", "others", "paused", "pause_wanted")]


@pytest.mark.unsanitized
@pytest.mark.parametrize("scheme", ["iser+tcp", "iscsi", "srp+tcp"])
@pytest.mark.parametrize("durability", ["target", "replay"])
def test_no_allocation_for_each_io(host, scheme, durability):
    shim, counter = host.shared / "count_allocations.so", host.disk(ctypes.sizeof(Counter))
    host.run(
        ["gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", ROOT / "tests/harness/count_allocations.c", "-o", shim]
    )
    portal = f"{scheme}://{host.address}:{free_port()}"
    daemon = Daemon(
        host,
        export("data", f"{portal}/{GUID if 'srp' in scheme else TARGET}/1", durability=durability),
        table("[[target]]", name=TARGET, srp_guid=f"0x{GUID}", listen=[portal], allow=["*"]),
        table("[[target.lun]]", id=1, path=host.disk(16 * MiB)),
        prefix=["env", f"LD_PRELOAD={shim}", f"ALLOCATION_COUNTER={counter}"],
    )
    handle = daemon.connect("data")
    with counter.open("r+b") as file:
        counts = Counter.from_buffer(mmap.mmap(file.fileno(), 0))
    offsets = itertools.count(0, 512)

    def allocations_during(sizes):
        before = counts.core + counts.others
        for size, offset in zip(sizes, offsets, strict=False):
            handle.pwrite(bytes(size), offset)
            handle.pread(size, offset)
        return counts.core + counts.others - before

    assert counts.core > 0 and counts.others > 0
    allocations_during(SIZES * 4)
    # The control plane's timers may allocate at any moment, but not in every short stretch.
    assert min(allocations_during(SIZES) for _ in range(32)) == 0

    # Its calls allocate in the core too. While it is paused there are none, however long the I/O takes.
    counts.pause_wanted = True
    host.cleanup.callback(setattr, counts, "pause_wanted", False)
    wait_until(lambda: counts.paused, "the control plane's next timer")
    allocations_during(SIZES * 4)  # A call that was under way ends meanwhile.
    before = counts.core
    allocations_during((SIZES + (4096,) * 60) * (REQUESTS // 64))
    assert counts.core == before
