#!/usr/bin/python3
"""An RBD LUN beside tgt's and beside `rbd bench`, the pause at a failover, and what each LUN costs.

Arguments choose among the parts: speed, failover and scale.
"""

import contextlib
import functools
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from common import ROUNDS, SECONDS, alternate, cpu_seconds, filled, new_host, publish, ratio
from harness import TARGET, KiB, MiB, fio, namespace, wait_until
from harness.ceph import USER, Ceph
from harness.daemon import Daemon, export, iserd
from harness.gateways import Gateway, log_in_with_multipath, pair
from harness.lab import Guest, Lab
from harness.machine import Host, Machine, free_port
from harness.multipath import multipath_tools, wait_for_paths

IMAGE_SIZE = 256 * MiB
Job = tuple[str, int, int]
JOBS: dict[str, Job] = {
    "4 KiB random read, depth 32": ("randread", 4 * KiB, 32),
    "1 MiB random read, depth 8": ("randread", MiB, 8),
    "1 MiB random write, depth 8": ("randwrite", MiB, 8),
    "4 KiB random write, depth 32": ("randwrite", 4 * KiB, 32),
}
# Small writes cut the OSD's objects into pieces, which makes it slower and slower. This joins them again.
REWRITE: Job = ("write", 4 * MiB, 2)
LUNS = 50
IDLE_SECONDS = 20


def rbd_bench(ceph: Ceph, image: str, job: Job, count: int) -> float:
    pattern, size, depth = job
    order = "rand" if "rand" in pattern else "seq"
    shape = (
        f"--io-type {pattern.removeprefix('rand')} --io-pattern {order} --io-size {size} --io-threads {depth}"
    )
    out = ceph.rbd("bench", image, shape, "--io-total", count * size, "--rbd-cache=false").out
    return float(re.findall(r"ops/sec: +([\d.]+)", out)[-1])


def written_image(ceph: Ceph) -> str:
    image = ceph.image(IMAGE_SIZE)
    rbd_bench(ceph, image, REWRITE, IMAGE_SIZE // REWRITE[1])
    return image


def tgt(host: Host, ceph: Ceph, cache: bool) -> str:
    """librbd's cache is on unless its user turns it off."""
    port = free_port()
    address, control = f"127.0.0.1:{port}", f"export TGT_IPC_SOCKET={host.scratch}/tgt{port}\n"
    conf = ceph.client_conf(ceph.keyring, rbd_cache=str(cache).lower())
    host.spawn(f"{control}exec tgtd -f --iscsi portal={address}")
    admin = "tgtadm --lld iscsi --tid 1"
    store = f"--bstype rbd -b {written_image(ceph)} --bsopts 'conf={conf};id={USER}'"
    host.run(f"""{control}
        until {admin} -o new -m target -T {TARGET}; do sleep 0.1; done
        {admin} -o new -m logicalunit -l 1 {store}
        {admin} -o bind -m target -I ALL""")
    return f"iscsi://{address}/{TARGET}/1"


def perf(host: Host, url: str, job: Job) -> float:
    pattern, size, depth = job
    shape = ("--pattern", pattern, "--size", size, "--depth", depth, "--duration", f"{SECONDS}s")
    # The cluster needs the cores, so the client does not poll.
    return json.loads(iserd(host, "perf", url, *shape, "--poll", "0s", "--json").out)["iops"]


def speed(host: Host, ceph: Ceph) -> None:
    gateway, direct = Gateway(host, ceph.store(written_image(ceph))).wait_role("owner"), written_image(ceph)
    gateway.add(lun=2, path=filled(host, host.scratch, IMAGE_SIZE), size=None)
    gateway.reload()
    counts = {
        job: int(rbd_bench(ceph, direct, job, 20 * job[2]) * SECONDS) for job in [*JOBS.values(), REWRITE]
    }
    contenders: dict[str, Callable[[Job], float]] = {
        "iserd": functools.partial(perf, host, gateway.path()),
        "tgt": functools.partial(perf, host, tgt(host, ceph, cache=True)),
        "tgt, no cache": functools.partial(perf, host, tgt(host, ceph, cache=False)),
        "rbd bench": lambda job: rbd_bench(ceph, direct, job, counts[job]),
        "iserd on a file": functools.partial(perf, host, gateway.path(2)),
    }
    contenders["rbd bench"](REWRITE)

    def measure(run: Callable[[Job], float], job: Job) -> float:
        if job[:2] == ("randwrite", 4 * KiB):
            run(REWRITE)
        return run(job)

    rates, shares = [], []
    others = ["tgt", "tgt, no cache", "rbd bench", "both hops"]
    for label, job in JOBS.items():
        runs = alternate(
            {name: functools.partial(measure, run, job) for name, run in contenders.items()}, ROUNDS + 2
        )
        rates.append([label, *(f"{statistics.median(each):,.0f}" for each in runs.values())])
        hops = zip(runs["rbd bench"], runs["iserd on a file"], strict=True)
        runs["both hops"] = [1 / (1 / a + 1 / b) for a, b in hops]
        shares.append([label, *(f"{ratio(runs['iserd'], runs[other]):.2f}" for other in others)])
    publish("ceph-speed", ["Job", *contenders], rates)
    publish("ceph-shares", ["iserd's rate, divided by that of", *others], shares)


@contextlib.contextmanager
def killed(gateway: Gateway) -> Iterator[None]:
    gateway.daemon.kill()
    yield
    gateway.daemon.start()


def pauses(machine: Machine, disk: str, gateways: list[Gateway], settle: Callable[[], None]) -> list[str]:
    """The longest pause for each fault. It runs from the fault until fio has written and verified again."""
    longest = []
    with fio.Load(machine, disk, "--bs=4k", size=4 * MiB) as load:
        for fault in (killed, Gateway.frozen):
            seconds = []
            for _ in range(ROUNDS):
                owner, began = next(each for each in gateways if each.role() == "owner"), time.monotonic()
                with fault(owner):
                    load.wait_progress()
                    seconds.append(time.monotonic() - began)
                owner.wait_role("standby")
                settle()
                load.wait_progress()
            longest.append(f"{max(seconds):.0f} s")
    return longest


def failover(host: Host, ceph: Ceph) -> None:
    gateways = pair(host, ceph.store(ceph.image()), schemes=["iser+tcp"])
    daemon = Daemon(host, export("data", *(each.path() for each in gateways)))
    settle = functools.partial(wait_until, daemon.is_healthy, "both paths", 60)
    rows = [["iserd", *pauses(host, daemon.wait_up("data"), gateways, settle)]]
    lab = Lab(host.shared)
    host.cleanup.callback(lab.halt)
    guest = Guest(lab, host.shared, host.cleanup)
    gateways = pair(host, ceph.store(ceph.image()), address=guest.host_address)
    device = log_in_with_multipath(guest, gateways)
    rows.append(
        ["Linux with dm-multipath", *pauses(guest, device, gateways, lambda: wait_for_paths(guest, 2))]
    )
    publish("ceph-failover", ["Initiator", "The owner is killed", "The owner is frozen"], rows)


def usage(gateway: Gateway) -> tuple[float, ...]:
    """Threads, descriptors, resident MiB, and the idle share of a core in percent."""
    pid = gateway.daemon.process.pid
    before = cpu_seconds(pid)
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds(pid) - before) / IDLE_SECONDS * 100
    descriptors, resident = gateway.daemon.footprint()
    return len(os.listdir(Path(f"/proc/{pid}/task"))), descriptors, resident / MiB, share


def scale(host: Host, ceph: Ceph) -> None:
    rows = []
    for count in (1, LUNS):
        owner, standby = pair(host, *(ceph.store(ceph.image()) for _ in range(count)))
        threads, descriptors, resident, share = usage(owner)
        began = time.monotonic()
        owner.daemon.kill()

        def has_all(gateway: Gateway = standby) -> bool:
            time.sleep(0.2)
            return all(
                it["gateway"]["role"] == "owner" for it in gateway.daemon.status()["targets"][0]["luns"]
            )

        wait_until(has_all, "every LUN to move", 300)
        moved = f"{time.monotonic() - began:.0f} s"
        rows.append([count, threads, descriptors, f"{resident:.0f} MiB", f"{share:.1f}%", moved])
        standby.daemon.stop()
    publish(
        "ceph-scale", ["LUNs", "Threads", "Descriptors", "Memory", "Idle CPU", "All have failed over"], rows
    )


def main() -> None:
    parts = {part.__name__: part for part in (speed, failover, scale)}
    multipath_tools()
    namespace.isolate()
    for name in sys.argv[1:] or parts:
        with new_host() as host:
            parts[name](host, Ceph(host))


if __name__ == "__main__":
    main()
