#!/usr/bin/python3
"""An attached device beside the kernel's iSER initiator, against LIO on rxe. The figures are emulated.

mounted.py [counted] [timed]
"""

import json
import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from common import ROUNDS, new_host, publish, ratio
from harness import TARGET, MiB, namespace
from harness.attached import load_drivers
from harness.daemon import Daemon, export
from harness.kernel import OpenIscsi
from harness.lab import Guest, Lab
from harness.lio import Lio
from harness.machine import authority

LUN_SIZE = 32 * MiB
KERNEL = "The kernel's"
FRONTENDS = {"iserd, ublk": "ublk", "iserd, NBD": "nbd"}
JOBS = {
    "4 KiB read, depth 1": {"rw": "randread", "bs": "4k", "iodepth": 1, "number_ios": 1000},
    "4 KiB read, depth 32": {"rw": "randread", "bs": "4k", "iodepth": 32, "number_ios": 4000},
    "4 KiB write, depth 32": {"rw": "randwrite", "bs": "4k", "iodepth": 32, "number_ios": 4000},
    "1 MiB read, depth 8": {"rw": "read", "bs": "1m", "iodepth": 8, "number_ios": 32},
    "First read after 0.7 s idle": {
        "rw": "randread",
        "bs": "4k",
        "iodepth": 1,
        "number_ios": 8,
        "thinktime": "700ms",
    },
}


@dataclass(frozen=True)
class Mode:
    qemu_options: tuple[str, ...]
    rounds: int
    counts_instructions: bool


MODES = {
    # Each instruction takes a nanosecond of the guest's time, and no job leaves its CPU idle during an I/O.
    "counted": Mode(("-smp", "1", "-icount", "shift=0"), 1, counts_instructions=True),
    "timed": Mode(("-smp", "2"), ROUNDS, counts_instructions=False),
}


def attach_devices(guest: Guest) -> dict[str, str]:
    guest.rdma("rxe")
    lio = Lio(guest, "iser")
    disk = lio.add(size=LUN_SIZE)
    guest.run(["dd", "if=/dev/zero", f"of={disk.path}", "bs=1M", f"count={LUN_SIZE // MiB}"])
    lio.start()
    devices = {KERNEL: OpenIscsi(guest, "iser").login(authority(lio.address, lio.port), TARGET)}
    load_drivers(guest)
    for label, frontend in FRONTENDS.items():
        daemon = Daemon(guest, export(frontend, lio.url(), attach=True, frontend=frontend))
        daemon.wait_log("export is attached", timeout=120)
        devices[label] = f"/dev/iserd/{frontend}"
    return devices


def rate(job: Mapping) -> float:
    """At depth 1 it follows from the latency, which leaves out the pauses between requests."""
    (done,) = (job[side] for side in ("read", "write") if job[side]["total_ios"])
    return 1e9 / done["lat_ns"]["mean"] if job["job options"]["iodepth"] == "1" else done["iops"]


def measure(guest: Guest, devices: Mapping[str, str], rounds: int) -> dict[tuple[str, str], list[float]]:
    """One fio runs every job in turn, since its start takes longer than most of them."""
    order = [(name, label) for name in JOBS for _ in range(rounds) for label in devices]
    command = ["fio", "--output-format=json", "--ioengine=libaio", "--direct=1", "--allow_file_create=0"]
    for name, label in order:
        command += ["--name=job", "--stonewall", f"--filename={devices[label]}"]
        command += [f"--{key}={value}" for key, value in JOBS[name].items()]
    out = guest.run(command, timeout=1800).out
    rates: dict[tuple[str, str], list[float]] = {}
    for key, job in zip(order, json.loads(out[out.index("{") :])["jobs"], strict=True):
        rates.setdefault(key, []).append(rate(job))
    return rates


def compare(name: str, mode: Mode) -> None:
    with new_host() as host:
        lab = Lab(host.shared)
        lab.qemu_options = mode.qemu_options
        host.cleanup.callback(lab.halt)
        guest = Guest(lab, host.shared, host.cleanup)
        rates = measure(guest, attach_devices(guest), mode.rounds)

    def cell(job: str, label: str) -> str:
        median = statistics.median(rates[job, label])
        figure = f"{1e6 / median if mode.counts_instructions else median:,.0f}"
        return figure if label == KERNEL else f"{figure} ({ratio(rates[job, label], rates[job, KERNEL]):.2f})"

    labels = [KERNEL, *FRONTENDS]
    publish(f"mounted {name}", ["", *labels], ([job, *(cell(job, each) for each in labels)] for job in JOBS))


def main() -> None:
    names = sys.argv[1:] or list(MODES)
    if not MODES.keys() >= set(names):
        sys.exit(f"the modes are {' and '.join(MODES)}")
    namespace.isolate()
    for name in names:
        compare(name, MODES[name])


if __name__ == "__main__":
    main()
