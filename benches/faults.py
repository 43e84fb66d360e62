#!/usr/bin/python3
"""iserd beside open-iscsi with dm-multipath, under the same faults at the same time.

It fails if iserd shows more errors or a clearly longer pause, or if either stack has wrong data.
Arguments choose among the faults, and the page then stays as it is.
"""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from common import ROOT, new_host, publish, show
from harness import namespace
from harness.lab import Guest, Lab
from harness.machine import Process
from harness.multipath import multipath_tools
from sick_path import Sickness, aborted, busy, mute
from stacks import HEALTHY, SECTORS, Layout, Stack, Stacks, whole

# Seconds of load before a fault, and after it.
LEAD, TAIL = 3, 4
# Blocks that have failed for good get requests for only this long, so that each has time for an answer.
LASTING_LOAD = 8
# A pause is clearly longer if it exceeds the other by a quarter and by one second more.
PAUSE_FACTOR, PAUSE_MARGIN = 1.25, 1.0
# A guest that needs more seconds than this to change the store is short of CPU time.
SLOWEST_CHANGE = 3
SECTORS_PER_SLOT = 16


@dataclass(frozen=True)
class Stream:
    lun: int
    first_slot: int
    per_second: int


RANGE, REST, NEIGHBOUR = STREAMS = Stream(1, 1024, 1), Stream(1, 2048, 4), Stream(2, 1024, 5)


@dataclass(frozen=True)
class Fault:
    label: str
    seconds: int
    store: Layout | None = None
    path: Sickness | None = None
    sick: tuple[Stream, ...] = ()
    # It is there before the first request, and is repaired only so that the run can end.
    lasting: bool = False


def bad_range(disk: str) -> list[tuple[int, str]]:
    start, end = RANGE.first_slot * SECTORS_PER_SLOT, REST.first_slot * SECTORS_PER_SLOT
    return [(start, f"linear {disk} 0"), (end - start, "error"), (SECTORS - end, f"linear {disk} {end}")]


LUN = (RANGE, REST)
FAULTS = {
    "none": Fault("None", 0),
    "flakey": Fault("dm-flakey: fails for 2 s in every 7", 21, whole("flakey {} 0 5 2"), sick=LUN),
    "outage": Fault("dm-error: the whole store", 8, whole("error"), sick=LUN),
    "range": Fault("dm-error for good: a range", 25, bad_range, sick=(RANGE,), lasting=True),
    "dead": Fault("dm-error for good: the whole store", 25, whole("error"), sick=LUN, lasting=True),
    "slow": Fault("dm-delay: 2 s for each request", 12, whole("delay {} 0 2000"), sick=LUN),
    "hung": Fault("dm-delay: the store hangs", 60, whole("delay {} 0 3600000"), sick=LUN),
    "busy": Fault("One path answers BUSY", 20, path=busy),
    "failing": Fault("One path answers ABORTED COMMAND", 15, path=aborted),
    "mute": Fault("One path answers pings but no I/O", 50, path=mute),
}


@dataclass
class Tally:
    """What one stack's requests to the sick blocks, or to the healthy ones, came to."""

    requests: int = 0
    errors: int = 0
    # Still waiting when a lasting fault was repaired.
    unanswered: int = 0
    corrupt: int = 0
    pause: float = 0
    # The guest's uptime when the longest pause began, to find it in the logs.
    paused_at: float = 0

    def add(self, due: float, ended: float, outcome: str, timed_from: float, deadline: float) -> None:
        self.requests += 1
        self.corrupt += outcome == "corrupt"
        self.unanswered += ended > deadline
        self.errors += outcome == "error" and ended <= deadline
        if due >= timed_from:
            self.pause, self.paused_at = max((self.pause, self.paused_at), (ended - due, due))

    def cells(self) -> list[str]:
        unanswered = f", and {self.unanswered} unanswered" if self.unanswered else ""
        return [f"{self.errors}{unanswered}", f"{self.pause:.1f} s"]


# For the sick blocks and for the healthy ones, iserd's tally and then dm-multipath's.
Result = dict[str, tuple[Tally, Tally]]


def start_load(stacks: Stacks, fault: Fault) -> tuple[Process, list[tuple[Stack, Stream]]]:
    streams = [(stack, stream) for stream in STREAMS for stack in stacks.both]
    command = [ROOT / "build/bench/paced"]
    for stack, stream in streams:
        seconds = LEAD + fault.seconds + TAIL
        if fault.lasting and stream in fault.sick:
            seconds = LASTING_LOAD
        command += [stack.devices[stream.lun], stack.disks[stream.lun], stream.first_slot]
        command += [seconds * stream.per_second, 1000 / stream.per_second]
    load = stacks.guest.spawn(command)
    load.wait_log("started")
    return load, streams


def begin(stacks: Stacks, fault: Fault) -> None:
    if fault.store:
        stacks.map_store(fault.store)
    for stack in stacks.both:
        stack.paths[0].sickness = fault.path


def meet(stacks: Stacks, fault: Fault) -> Result:
    stacks.wait_ready()
    stacks.slowest_change = 0
    for stack in stacks.both:
        stack.take_events()
    if fault.lasting:
        begin(stacks, fault)
    load, streams = start_load(stacks, fault)
    if not fault.lasting:
        time.sleep(LEAD)
        begin(stacks, fault)
    time.sleep(fault.seconds)
    for stack in stacks.both:
        stack.paths[0].heal()
    repaired = stacks.map_store(HEALTHY)
    assert load.wait(90) == 0, load.describe()

    result: Result = {}
    requests = [line.split() for line in load.out.splitlines()]
    # The first requests find an idle LUN and cold code, which under emulation can take seconds.
    warm = float(requests[0][1]) + LEAD
    for number, due, ended, outcome in requests:
        stack, stream = streams[int(number)]
        sick = stream in fault.sick
        tallies = result.setdefault("sick" if sick else "healthy", (Tally(), Tally()))
        limits = (0, repaired) if sick and fault.lasting else (warm, math.inf)
        tallies[stacks.both.index(stack)].add(float(due), float(ended), outcome, *limits)
    return result


def reasons_to_discard(stacks: Stacks, fault: Fault) -> Iterator[str]:
    """Prints what the paths have carried, and yields the reasons why the last result does not count."""
    for stack in stacks.both:
        events = stack.take_events()
        print(f"  on the paths of {stack.name}: {dict(events) or 'nothing unusual'}", flush=True)
        if fault.path and not events[fault.path.__name__]:
            yield f"{stack.name} did not meet the fault"
    if stacks.slowest_change > SLOWEST_CHANGE:
        yield "the machine was too busy for these figures to count"


def shortfalls(result: Result) -> Iterator[str]:
    for blocks, (ours, theirs) in result.items():
        if ours.corrupt or theirs.corrupt:
            yield f"{blocks} blocks with wrong data: iserd {ours.corrupt}, dm-multipath {theirs.corrupt}"
        failed = [tally.errors + tally.unanswered for tally in (ours, theirs)]
        if failed[0] > failed[1]:
            yield f"iserd failed {failed[0]} requests to {blocks} blocks, dm-multipath {failed[1]}"
        if ours.pause > theirs.pause * PAUSE_FACTOR + PAUSE_MARGIN:
            yield (
                f"iserd paused {blocks} blocks for {ours.pause:.1f} s (from uptime {ours.paused_at:.1f}), "
                f"dm-multipath for {theirs.pause:.1f} s"
            )


HEADER = [
    "Fault",
    "Blocks",
    "Requests",
    "iserd: errors",
    "Longest pause",
    "dm-multipath: errors",
    "Longest pause",
]


def rows(fault: Fault, result: Result) -> Iterator[list[object]]:
    label = f"{fault.label} ({fault.seconds} s)" if fault.seconds else fault.label
    for blocks, (ours, theirs) in result.items():
        yield [label, blocks, ours.requests, *ours.cells(), *theirs.cells()]
        label = ""


def main(chosen: Sequence[str]) -> None:
    if not set(chosen) <= set(FAULTS):
        sys.exit(f"{__doc__}The faults are: {' '.join(FAULTS)}")
    tools = multipath_tools()
    namespace.isolate()
    table, failures, discarded = [], [], []
    with new_host() as host:
        lab = Lab(host.shared)
        host.cleanup.callback(lab.halt)
        stacks = Stacks(host, Guest(lab, host.shared, host.cleanup), tools)
        for number, name in enumerate(chosen or FAULTS):
            print(f"{name}:", flush=True)
            if number:
                stacks.forget()
            result = meet(stacks, FAULTS[name])
            for row in rows(FAULTS[name], result):
                print("  " + " | ".join(map(str, row[1:])), flush=True)
                table.append(row)
            failures += [f"{name}: {text}" for text in shortfalls(result)]
            discarded += [f"{name}: {text}" for text in reasons_to_discard(stacks, FAULTS[name])]
        (show if chosen or discarded else publish)("faults", HEADER, table)
    sys.exit("\n".join(failures + discarded) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
