"""SIGKILL at random moments loses no change that a command confirmed, and leaves no half of one."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

from harness import INITIATOR, TARGET, MiB, pattern, scaled, wait_until
from harness.fleet import Fleet

WORKERS = 4


class Worker:
    """Goes round a cycle of commands on objects of its own. After each, it expects a known state."""

    def __init__(self, fleet, number):
        self.fleet, self.daemon, self.position, self.confirmed = fleet, fleet.server, 0, 0
        self.target, self.export = f"{TARGET}-{number}", f"v{number}"
        self.identity = None
        target, store = self.target, fleet.store(self.export)
        store.write_bytes(pattern(MiB, number))
        self.data = store.read_bytes()
        add_export = ["export", "add", self.export, f"{fleet.portal}/{target}/1", "--set", "quarantine=0"]
        steps = [
            (["target", "add", target, "--listen", fleet.portal], {"target": True}),
            (["lun", "add", target, 1, "--path", store], {"lun 1": MiB}),
            (["lun", "add", target, 2, "--size", "1MiB"], {"lun 2": MiB}),
            (["lun", "resize", target, 2, "2MiB"], {"lun 2": 2 * MiB}),
            (["target", "allow", target, INITIATOR], {"allow": True}),
            (add_export, {"export": "rw"}),
            ([*add_export, "--read-only", "--replace"], {"export": "ro"}),
            (["export", "remove", self.export], {"export": None}),
            (["lun", "remove", target, 2], {"lun 2": None}),
            (["target", "remove", target], {"target": None, "lun 1": None, "allow": None}),
        ]
        self.commands, self.states = [command for command, _ in steps], [{}]
        for _, change in steps:
            self.states.append({key: it for key, it in {**self.states[-1], **change}.items() if it})

    def advance(self):
        self.position = (self.position + 1) % len(self.commands)

    def work(self):
        """Returns once the daemon is gone."""
        while not (
            done := self.fleet.run(self.daemon, *self.commands[self.position], check=False)
        ).returncode:
            self.advance()
            self.confirmed += 1
        assert "daemon" in done.stderr and done.returncode == 1, done

    def check(self, status, allowed):
        found = {}
        for target in (each for each in status["targets"] if each["name"] == self.target):
            found |= {"target": True} | {f"lun {lun['lun']}": lun["size"] for lun in target["luns"]}
            identities = {lun["wwid"] for lun in target["luns"] if lun["lun"] == 1}
            self.identity = self.identity or identities
            assert not identities or identities == self.identity
        for export in (each for each in status["exports"] if each["name"] == self.export):
            found["export"] = "ro" if export["read_only"] else "rw"
        found |= {"allow": True} if self.target in allowed else {}
        assert found in self.states[self.position : self.position + 2], (self.commands[self.position], found)
        if found != self.states[self.position]:
            self.advance()
        assert self.fleet.store(self.export).read_bytes() == self.data


def test_sigkill_at_random_moments(host):
    fleet, chance = Fleet(host), random.Random(1)
    daemon, workers = fleet.server, [Worker(fleet, number) for number in range(WORKERS)]
    with ThreadPoolExecutor(WORKERS) as pool:
        for _ in range(scaled(8, 300)):
            running = [pool.submit(worker.work) for worker in workers]
            goal = sum(worker.confirmed for worker in workers) + chance.randint(1, 12)
            wait_until(lambda goal=goal: sum(worker.confirmed for worker in workers) >= goal, "commands")
            time.sleep(chance.uniform(0, 0.02))
            daemon.kill()
            for each in running:
                each.result()
            daemon.start()
            assert not daemon.lines("no such target")
            status = json.loads(daemon.command("status", "--json", "--wait", "60s").out)
            listed = json.loads(daemon.command("target", "list", "--json").out)
            allowed = [each["object"].get("target") for each in listed]
            for worker in workers:
                worker.check(status, allowed)
