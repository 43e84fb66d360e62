#!/usr/bin/python3
"""How long it takes to make and export a volume by command, and to remove it, with few and with many."""

import os
import statistics
import time
from collections.abc import Callable

from common import new_host, publish
from harness import TARGET, fio, namespace
from harness.fleet import Fleet

VOLUMES = int(os.environ.get("BENCH_VOLUMES", "1000"))
SAMPLE = VOLUMES // 10


def first_and_last(step: Callable[[int], None]) -> list[str]:
    """Milliseconds for the first and the last tenth of the volumes: the median, and then the mean."""
    times = []
    for number in range(1, VOLUMES + 1):
        start = time.monotonic()
        step(number)
        times.append(1000 * (time.monotonic() - start))
    ends = (times[:SAMPLE], times[-SAMPLE:])
    return [f"{statistics.median(end):.0f} ({statistics.fmean(end):.0f})" for end in ends]


def measure(layout: str, has_own_target: bool) -> list[list[str]]:
    with new_host() as host:
        fleet = Fleet(host)
        fleet.add_target()
        fleet.add_volume("busy", 0, size="16MiB")

        def place(number: int) -> tuple[int, str]:
            return (0, f"{TARGET}-{number}") if has_own_target else (number, TARGET)

        def make(number: int) -> None:
            lun, target = place(number)
            if has_own_target:
                fleet.add_target(target)
            fleet.add_volume(f"vol{number}", lun, target)

        def remove(number: int) -> None:
            lun, target = place(number)
            fleet.remove_volume(f"vol{number}", lun, target)
            if has_own_target:
                fleet.run(fleet.server, "target", "remove", target)

        with fio.Load(host, fleet.client.uri("busy"), "--bs=4k", "--rate_iops=2000") as load:
            made = first_and_last(make)
            assert fleet.client.read(f"vol{VOLUMES}") == bytes(512) and fleet.client.is_healthy()
            removed = first_and_last(remove)
            load.wait_progress()
        assert list(fleet.client.paths()) == ["busy"]
        return [[f"Make and export, {layout}", *made], [f"Remove, {layout}", *removed]]


def main() -> None:
    namespace.isolate()
    rows = measure("all in one target", False) + measure("a target for each", True)
    publish("fleet", [f"{VOLUMES:,} volumes", f"First {SAMPLE}, ms", f"Last {SAMPLE}, ms"], rows)


if __name__ == "__main__":
    main()
