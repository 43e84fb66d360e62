#!/usr/bin/python3
"""How closely each limit is held, and what a neighbour without a limit gets meanwhile.

It fails if a rate is more than 5% off its limit, or if the neighbour loses more than noise explains.
Arguments choose among the places of a limit, and the page then stays as it is.
"""

import functools
import json
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common import alternate, filled, new_host, publish, ratio, show
from harness import INITIATOR, KiB, MiB, namespace
from harness.daemon import Daemon, export, table
from harness.machine import Host
from harness.served import Served

PLACES = EXPORT, LUN, ALLOW = "export", "lun", "allow"
OTHER = "iqn.2026-01.test.lab:other"
LUN_SIZE = 64 * MiB
# The ramp leaves out the burst that a limit allows after a pause.
TIMING = ("--time_based", "--ramp_time=300ms", "--runtime=1200ms")
# Two connections, so that an export with two queues uses both.
CONNECTIONS, DEPTH, NEIGHBOUR_DEPTH = 2, 16, 8
TOLERANCE, LEAST_FOR_NEIGHBOUR = 0.05, 0.75
ENGINE = table("[engine]", reactors=2)


@dataclass(frozen=True)
class Limit:
    key: str
    value: int
    shown: str
    pattern: str
    size: int
    operations: int  # that it allows in a second


LIMITS = (
    Limit("iops_limit", 5000, "5,000 IOPS", "randread", 4 * KiB, 5000),
    Limit("bandwidth_limit", 50 * MiB, "50 MiB/s", "randwrite", 32 * KiB, 1600),
)


@dataclass(frozen=True)
class Round:
    # In operations a second.
    tenant: float
    neighbour: float
    neighbour_p99: float


class Site:
    """The tenant's export and its neighbour's. They share sessions, unless the limit is the initiator's."""

    def __init__(self, host: Host, place: str, queues: int) -> None:
        self.host, self.place, self.queues = host, place, queues
        self.target = Served(host, "iser+tcp", queues=queues, allow=[INITIATOR, OTHER])
        self.stores = {lun: {"path": filled(host, host.scratch, LUN_SIZE)} for lun in (1, 2)}
        self.server = Daemon(host, *self._target({}))
        self.tenant = self.neighbour = Daemon(host, *self._exports({}))
        if place == ALLOW:
            self.neighbour = Daemon(host, ENGINE, self._export("neighbour", 2), initiator={"name": OTHER})
        # The target maps each page of a file when it is first read.
        for uri in (self.tenant.wait_up("tenant"), self.neighbour.wait_up("neighbour")):
            host.run(["nbdcopy", "--no-extents", uri, "null:"])

    def _export(self, name: str, lun: int, **keys: int) -> str:
        return export(name, self.target.url(lun=lun), queues=self.queues, **keys)

    def _exports(self, keys: Mapping[str, int]) -> list[str]:
        beside = [] if self.place == ALLOW else [self._export("neighbour", 2)]
        return [ENGINE, self._export("tenant", 1, **keys), *beside]

    def _target(self, keys: Mapping[str, int]) -> list[str]:
        self.target.luns = {1: {**self.stores[1], **(keys if self.place == LUN else {})}, 2: self.stores[2]}
        self.target.keys["allow"] = [{"name": INITIATOR, **(keys if self.place == ALLOW else {})}, OTHER]
        return [ENGINE, str(self.target)]

    def run(self, limit: Limit, is_paced: bool) -> Round:
        """Either iserd holds the tenant to the limit, or fio paces it to the same rate."""
        keys = {} if is_paced else {limit.key: limit.value}
        if self.place == EXPORT:
            self.tenant.reload(*self._exports(keys))
        else:
            self.server.reload(*self._target(keys))
        command = [
            *("fio", "--output-format=json", "--thread", "--ioengine=nbd", f"--size={LUN_SIZE}", *TIMING),
            *("--lat_percentiles=1", "--percentile_list=99"),
            *("--name=neighbour", f"--uri={self.neighbour.uri('neighbour')}"),
            *("--rw=randread", "--bs=4k", f"--iodepth={NEIGHBOUR_DEPTH}"),
            *("--name=tenant", f"--uri={self.tenant.uri('tenant')}", f"--numjobs={CONNECTIONS}"),
            *(f"--rw={limit.pattern}", f"--bs={limit.size}", f"--iodepth={DEPTH}"),
            *([f"--rate_iops={limit.operations // CONNECTIONS}"] if is_paced else []),
        ]
        report = self.host.run(command).out
        neighbour, *tenant = json.loads(report[report.index("{") :])["jobs"]
        rate = sum(job["read"]["iops"] + job["write"]["iops"] for job in tenant)
        reads = neighbour["read"]
        return Round(rate, reads["iops"], reads["lat_ns"]["percentile"]["99.000000"])


def measure(site: Site, limit: Limit, failures: list[str]) -> list[object]:
    cases = {"limited": False, "paced": True}
    rounds = alternate({name: functools.partial(site.run, limit, it) for name, it in cases.items()})
    limited, paced = rounds["limited"], rounds["paced"]
    shares = sorted(each.tenant / limit.operations for each in limited)
    rate = ratio((each.neighbour for each in limited), (each.neighbour for each in paced))
    p99 = ratio((each.neighbour_p99 for each in limited), (each.neighbour_p99 for each in paced))
    case = f"{limit.shown} on the {site.place}, with {site.queues} queue(s)"
    if shares[0] < 1 - TOLERANCE or shares[-1] > 1 + TOLERANCE:
        failures.append(f"{case}: the rate is from {shares[0]:.1%} to {shares[-1]:.1%} of the limit")
    if rate < LEAST_FOR_NEIGHBOUR:
        failures.append(f"{case}: the neighbour gets {rate:.2f} of its rate")
    held = f"{statistics.median(shares):.1%} ({shares[0]:.1%} to {shares[-1]:.1%})"
    neighbour = f"{statistics.median(each.neighbour for each in limited):,.0f}"
    return [site.place, site.queues, limit.shown, held, neighbour, f"{rate:.2f}", f"{p99:.2f}"]


def main(chosen: Sequence[str]) -> None:
    if not set(chosen) <= set(PLACES):
        sys.exit(f"{__doc__}The places are: {' '.join(PLACES)}")
    namespace.isolate()
    rows: list[list[object]] = []
    failures: list[str] = []
    for place in chosen or PLACES:
        for queues in (1, 2):
            with new_host() as host:
                site = Site(host, place, queues)
                rows += [measure(site, limit, failures) for limit in LIMITS]
    header = ["Limit on", "Queues", "Limit", "Rate, of the limit", "Neighbour, IOPS"]
    header += ["Multiple of paced", "99th percentile, multiple of paced"]
    (show if chosen else publish)("throttling", header, rows)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
