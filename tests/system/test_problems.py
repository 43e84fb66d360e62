"""What `status`, `top`, the metrics and systemd's line say of a problem, while it lasts and afterwards."""

import contextlib
import ctypes
import json
import os
import re
import socket
import time
from datetime import datetime

import pytest
from harness import ROOT, TARGET, MiB, pattern, sick, wait_until
from harness.daemon import Daemon, export, finish, is_done, start_write, table
from harness.machine import free_port
from harness.metrics import Metrics
from harness.served import Served
from harness.sick import SickTarget

import nbd

NOT_HEALTHY = 3
DATA = pattern(4096)
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


def lasting(part):
    return [problem["cause"] for problem in part["problems"] if not problem["until"]]


def exports(daemon):
    return {each["name"]: each for each in daemon.status()["exports"]}


def try_write(handle, offset=0):
    with contextlib.suppress(nbd.Error):
        handle.pwrite(DATA, offset)


def test_each_export_names_its_own_cause_and_then_when_it_ended(host):
    answers = {
        "bad_block": sick.MEDIUM_ERROR,
        "store_full": sick.NO_SPACE,
        "reservation_conflict": sick.RESERVATION_CONFLICT,
        "write_protected": (7, 0x27, 0),
        "io_error": (4, 0x44, 0),
        "stuck_lun": sick.SILENCE,
        "well": None,
    }
    target, metrics = SickTarget(host, luns=len(answers)), Metrics()
    sections = [export(name, target.url(lun)) for lun, name in enumerate(answers)]
    daemon = Daemon(host, metrics.section, *sections)
    handles = {name: daemon.connect(name) for name in answers}
    causes = [name for name in answers if name != "well"]
    start = int(time.time())
    target.script = lambda command: list(answers.values())[command.lun] if command.is_write else None
    stuck = start_write(handles["stuck_lun"], DATA, 8192)
    assert not is_done(handles["stuck_lun"], stuck)

    def keep_writing(but=None):
        for name in handles.keys() - {but}:
            try_write(handles[name], 8192)
        return exports(daemon)

    def all_named():
        now = keep_writing(but="stuck_lun")
        return all(name in lasting(now[name]) for name in causes) and now

    during = wait_until(all_named, "every cause", 60)
    assert {each["state"] for each in during.values()} == {"up"}
    assert [name for name, each in during.items() if each["healthy"]] == ["well"]
    assert "at byte 8192" in during["bad_block"]["problems"][0]["message"]
    shown = daemon.command("status", check=False)
    assert shown.status == NOT_HEALTHY and "not healthy: export bad_block: bad block" in shown.out
    assert re.search(r"now +store full: .*\n +since \d{4}-\S+Z, for .*\n +next step: free", shown.out)
    assert "store_full (store full)" in daemon.command("top", "--interval", "100ms").out
    assert "\niserd_healthy 0\n" in metrics.page()
    for name in causes:
        label = f'export="{name}"'
        assert (metrics.value("export_up", label), metrics.value("export_healthy", label)) == (1, 0)
        since = metrics.value("problem_start_time_seconds", 'part="export"', label, f'cause="{name}"')
        assert start <= since <= time.time()

    target.heal()
    finish(handles["stuck_lun"], stuck)
    wait_until(lambda: keep_writing() and daemon.is_healthy(), "the problems to end", 60)
    for name, each in exports(daemon).items():
        assert each["healthy"] and bool(each["problems"]) == (name != "well")
        for problem in each["problems"]:
            assert start <= seconds(problem["since"]) <= seconds(problem["until"]) <= time.time()
    shown = daemon.command("status").out
    assert re.search(r"over +stuck LUN: .*\n +from \S+Z until \S+Z, .* ago", shown)
    assert "problem_start_time_seconds{" not in metrics.page()
    assert metrics.value("problem_end_time_seconds", 'cause="store_full"') >= start


def test_a_sick_path_is_not_healthy_although_its_export_is(host):
    target, metrics = SickTarget(host, portals=2), Metrics()
    daemon = Daemon(host, metrics.section, export("data", target.url(), target.url(portal=1)))
    handle = daemon.connect("data")
    wait_until(daemon.is_healthy, "both paths")
    target.script = lambda command: sick.BUSY if command.is_io and command.portal == 0 else None

    def is_sick():
        handle.pwrite(DATA, 0)
        now = exports(daemon)["data"]
        return now["healthy"] and lasting(now["paths"][0]) == ["sick_path"] and now

    first, second = wait_until(is_sick, "a sick path")["paths"]
    assert first["state"] in ("active", "standby") and not first["healthy"] and second["healthy"]
    shown = daemon.command("status", check=False)
    assert shown.status == NOT_HEALTHY and f"path {target.url()}: sick path" in shown.out
    ports = [f':{port}"' for port in target.ports]
    assert [metrics.value("path_healthy", port) for port in ports] == [0, 1]


def test_a_full_store_shows_in_both_roles(host):
    point = host.scratch / "small"
    point.mkdir()
    mount = f'mount -t tmpfs -o size=256k none {point} && exec "$@"'
    target = Served(host)
    target.add(1, 8 * MiB, path=point / "disk")
    target.add(2, MiB)
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    daemon = Daemon(host, str(target), export("data", target.url()), prefix=prefix)
    handle = daemon.connect("data")

    def both_full():
        with pytest.raises(nbd.Error, match="No space"):
            handle.pwrite(pattern(MiB), 0)
        status = daemon.status()
        parts = status["exports"] + status["targets"][0]["luns"]
        return [(part["state"], lasting(part)) for part in parts] == [
            ("up", ["store_full"]),
            ("up", ["store_full"]),
            ("up", []),
        ]

    wait_until(both_full, "the export and the LUN to be full")


@contextlib.contextmanager
def stopped_reactor(daemon):
    """Stops that one thread, as a page fault on a disk that hangs would."""
    thread = int(daemon.reactors()[0]["Pid"])
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    if ptrace(PTRACE_SEIZE, thread, None, None) != 0:
        pytest.skip(f"cannot trace the daemon: {os.strerror(ctypes.get_errno())}")
    try:
        ptrace(PTRACE_INTERRUPT, thread, None, None)
        os.waitpid(thread, WAIT_FOR_THREADS)
        yield
    finally:
        ptrace(PTRACE_DETACH, thread, None, None)


def test_status_answers_although_a_reactor_does_not(host):
    target = Served(host)
    target.add(1, MiB)
    daemon = Daemon(host, table("[engine]", reactors=1), str(target), export("data", target.url()))
    daemon.wait_up("data")
    with stopped_reactor(daemon):
        status = daemon.status()
    parts = status["exports"] + status["targets"][0]["luns"]
    assert not status["healthy"] and [*map(lasting, parts)] == [["stalled"]] * 2
    wait_until(daemon.is_healthy, "the reactor")


def broken_daemon(host, *sections, **keys):
    """A path, a discovery portal, a portal and a LUN are down. The LUN's store is the file returned."""
    closed, store = f"iscsi://127.0.0.1:{free_port()}", host.scratch / "absent"
    target = Served(host)
    target.keys["listen"].append("iscsi://192.0.2.77")
    target.luns[1] = {"path": store}
    own = export("data", f"{closed}/{TARGET}/1"), table("[[discover]]", portal=closed), str(target)
    return Daemon(host, *sections, *own, **keys), store


def test_whatever_is_down_says_since_when(host):
    start = int(time.time())
    daemon, store = broken_daemon(host)

    def parts():
        status = daemon.status()
        (data,), (target,) = status["exports"], status["targets"]
        return [data, *data["paths"], *status["discovery"], target["portals"][1], *target["luns"]]

    wait_until(lambda: [*map(lasting, parts())] == [["no_path"]] + [["down"]] * 4, "every failure")
    before = [seconds(part["problems"][0]["since"]) for part in parts()]
    assert all(start <= since <= time.time() for since in before)
    assert daemon.command("status", check=False).out.count(" since 2") == len(before)

    wait_until(lambda: time.time() > max(before) + 1, "the clock to move on")
    store.write_bytes(bytes(MiB))
    daemon.command("reload")
    wait_until(lambda: parts()[-1]["healthy"], "the LUN")
    after = [part["problems"][0] for part in parts()]
    assert [seconds(problem["since"]) for problem in after] == before
    assert seconds(after[-1]["until"]) > before[-1] and str(store) in after[-1]["message"]


def test_systemd_is_told_what_is_wrong(host):
    path = host.scratch / "notify"
    manager = host.cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.settimeout(60)
    manager.bind(os.fspath(path))
    broken_daemon(host, prefix=["env", f"NOTIFY_SOCKET={path}"])
    assert manager.recv(4096) == b"READY=1\n"
    assert manager.recv(4096).startswith(b"STATUS=Not healthy: export data: ")


def test_the_example_alerts_fire_for_a_reactor_that_does_not_answer(host, tmp_path):
    # Such a problem seems to have begun 3 s before each scrape.
    series = [
        {"series": f'iserd_problem_start_time_seconds{{part="{part}",cause="stalled"}}', "values": "-3+15x20"}
        for part in ("export", "lun")
    ]
    firing = {"expr": 'count(ALERTS{alertstate="firing"})', "eval_time": "3m", "exp_samples": [{"value": 2}]}
    case = {"interval": "15s", "input_series": series, "promql_expr_test": [firing]}
    file = tmp_path / "alerts_test.json"
    file.write_text(json.dumps({"rule_files": [os.fspath(ROOT / "config/alerts.yml")], "tests": [case]}))
    host.run(["promtool", "test", "rules", file])


def test_the_example_alerts_use_only_series_and_labels_that_exist(host):
    file, metrics = ROOT / "config/alerts.yml", Metrics()
    host.run(["promtool", "check", "rules", file])
    daemon, store = broken_daemon(host, metrics.section)
    # So that one problem is over.
    wait_until(lambda: lasting(daemon.status()["targets"][0]["luns"][0]) == ["down"], "the LUN to fail")
    store.write_bytes(bytes(MiB))
    daemon.command("reload")
    wait_until(lambda: "problem_end_time_seconds{" in metrics.page(), "the LUN")
    labels = {}
    for name, pairs in re.findall(r"^(iserd_\w+){(.*)} ", metrics.page(), re.MULTILINE):
        labels.setdefault(name, {"instance"}).update(re.findall(r'(\w+)="', pairs))
    starts, ends = (labels[f"iserd_problem_{end}_time_seconds"] for end in ("start", "end"))
    starts |= ends
    ends |= starts
    manual = (ROOT / "docs/operations.md").read_text() + (ROOT / "docs/metrics.md").read_text()
    rules = re.findall(r"expr: .*?(iserd_\w+)(.*)\n(?:.*\n)*?.*summary: (.*)", file.read_text())
    assert len(rules) == file.read_text().count("- alert:") - 1
    for name, expression, summary in rules:
        matchers = dict(re.findall(r'(\w+)=~?"(.*?)"', expression))
        assert {*matchers, *re.findall(r"\$labels\.(\w+)", summary)} <= labels[name]
        for values in matchers.values():
            assert all(f"| `{value}` |" in manual for value in values.split("|")), values
