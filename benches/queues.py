#!/usr/bin/python3
"""Each role on two queues, beside two processes with one queue each that share nothing.

The other end is null_peer.c, and each command moves only 512 bytes, so that iserd's own work for a command
has as large a part as it can. callgrind counts the instructions of the reactors, with polling off.
"""

import functools
import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from common import ROOT, ROUNDS, SECONDS, alternate, filled, new_host, publish, ratio
from harness import TARGET, MiB, namespace, wait_until
from harness.daemon import BINARY, Daemon, table
from harness.machine import Host, free_port

NULL_PEER = ROOT / "build/bench/null_peer"
BLOCK, DEPTH, LUN_SIZE = 512, 64, 64 * MiB
# The share of two processes' rate that two queues must reach.
NEEDED = {"read": 0.9, "write": 0.8}


class Run(NamedTuple):
    operations: int
    rate: float


class Setup(NamedTuple):
    """How many processes of iserd there are, with how many queues each, and what they run under."""

    processes: int
    queues: int
    prefix: Sequence[str] = ()
    poll: str = "50us"


Role = Callable[[Host, str, Setup], Run]


def total(results: Sequence[tuple[int, float]]) -> Run:
    return Run(sum(count for count, _ in results), sum(count / seconds for count, seconds in results))


def as_initiator(host: Host, direction: str, setup: Setup) -> Run:
    port = free_port()
    host.spawn([NULL_PEER, "target", port])
    wait_until(lambda: f":{port:04X} " in Path("/proc/net/tcp").read_text(), "the null target")
    url = f"iscsi://127.0.0.1:{port}/{TARGET}/0"
    shape = ["--pattern", f"rand{direction}", "--size", BLOCK, "--depth", DEPTH, "--queues", setup.queues]
    timing = ["--duration", f"{SECONDS}s", "--poll", setup.poll, "--json"]
    command = [*setup.prefix, BINARY, "perf", url, "--initiator-name", f"{TARGET}-perf", *shape, *timing]
    processes = [host.spawn(command) for _ in range(setup.processes)]
    assert all(each.wait() == 0 for each in processes), processes[0].describe()
    reports = (json.loads(each.out) for each in processes)
    return total([(each["operations"], each["seconds"]) for each in reports])


def as_target(host: Host, direction: str, setup: Setup) -> Run:
    ports, daemons = [free_port() for _ in range(setup.processes)], []
    for port in ports:
        listen = [f"iscsi://127.0.0.1:{port}"]
        sections = (
            table("[engine]", poll=setup.poll, reactors=setup.queues),
            table("[[target]]", name=TARGET, listen=listen, allow=["*"], queues=setup.queues),
            table("[[target.lun]]", id=0, path=filled(host, host.scratch, LUN_SIZE)),
        )
        daemons.append(Daemon(host, *sections, prefix=setup.prefix))
    shape = [TARGET, LUN_SIZE // BLOCK, DEPTH, SECONDS]
    clients = [host.spawn([NULL_PEER, direction, port, *shape]) for port in ports * setup.queues]
    assert all(each.wait() == 0 for each in clients), clients[0].describe()
    assert all(daemon.stop() == 0 for daemon in daemons)
    return total([(int(count), float(seconds)) for count, seconds in (each.out.split() for each in clients)])


def rate(role: Role, direction: str, setup: Setup) -> float:
    with new_host() as host:
        return role(host, direction, setup).rate


def instructions(role: Role, direction: str, queues: int) -> float:
    with new_host() as host:
        profile = host.shared / "profile"
        callgrind = ["valgrind", "--tool=callgrind", "--toggle-collect=reactor_run", "--fair-sched=yes"]
        setup = Setup(1, queues, [*callgrind, f"--callgrind-out-file={profile}"], "0s")
        operations = role(host, direction, setup).operations
        (count,) = re.findall(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)
        return int(count) / operations


def main() -> None:
    namespace.isolate()
    rows, short = [], []
    for name, role in (("Initiator", as_initiator), ("Target", as_target)):
        for direction, needed in NEEDED.items():
            setups = {"processes": Setup(2, 1), "queues": Setup(1, 2)}
            runs = {each: functools.partial(rate, role, direction, setup) for each, setup in setups.items()}
            rates = alternate(runs, ROUNDS + 2)
            share = ratio(rates["queues"], rates["processes"])
            counts = (f"{instructions(role, direction, queues):,.0f}" for queues in (1, 2))
            medians = (f"{round(statistics.median(rates[each]), -3):,.0f}" for each in setups)
            rows.append([f"{name}, {direction}s", *medians, f"{share:.0%}", *counts])
            short += [rows[-1][0]] * (share < needed)
    header = ["", "Two processes", "Two queues", "Share", "Instructions, one queue", "Two queues"]
    publish("queues", header, rows)
    assert not short, f"two queues fall short: {short}"


if __name__ == "__main__":
    main()
