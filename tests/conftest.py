"""The fixtures of the system tests. See tests/README.md."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import ROOT, SOAK, namespace, scaled  # noqa: E402
from harness.bench import Bench  # noqa: E402
from harness.ceph import Ceph  # noqa: E402
from harness.daemon import CRASH  # noqa: E402
from harness.lab import CHEAP_EMULATION, FULL_EMULATION, Guest, Lab, Unavailable  # noqa: E402
from harness.machine import Host  # noqa: E402
from harness.pairings import make_peer  # noqa: E402
from harness.tgt import Tgt  # noqa: E402

IN_CI = os.environ.get("CI", "").lower() in ("1", "true")


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="N/COUNT", help="run only one part of the cases")


def pytest_configure(config):
    # pytest keeps only the last three runs in a folder, so each checkout and each shard has its own.
    number, count = config.option.shard.split("/")
    runs = ROOT / "build/runs" / (number if count != "1" else "")
    runs.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(runs))
    try:
        namespace.isolate()
    except OSError as error:
        raise pytest.UsageError(error) from error


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(config, items):
    """Marks the tests that use the guest, and runs them last so that it boots once and late."""
    for costly in ("install", "upgrade"):
        if costly not in config.option.markexpr:
            items[:] = [item for item in items if not item.get_closest_marker(costly)]
    items[:] = [item for item in items if SOAK or not item.get_closest_marker("soak")]
    for item in items:
        if "guest" in item.fixturenames:
            item.add_marker(pytest.mark.lab)
        if "ceph" in item.fixturenames:
            item.add_marker(pytest.mark.ceph)
    items.sort(key=lambda item: item.get_closest_marker("lab") is not None)
    yield  # pytest applies -m and -k
    # Neighbouring cases take about the same time, so dealing them out in turn gives even shards.
    number, count = map(int, config.option.shard.split("/"))
    items[:] = items[number - 1 :: count]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item):
    """Turns a hang into a failure. A call blocked in libnbd returns when the signal interrupts it."""

    def expire(*_):
        raise TimeoutError("the test did not end")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(3600 if item.get_closest_marker("install") else scaled(600, 3600))
    yield
    signal.alarm(0)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.skipped and IN_CI:
        report.outcome = "failed"
        report.longrepr = f"a skipped test is a failure in CI: {report.longrepr}"
    if report.failed and (folder := getattr(item, "logs", None)):
        for log in sorted(folder.glob("*.log")):
            if tail := log.read_text(errors="replace").splitlines()[-25:]:
                report.sections.append((str(log), "\n".join(tail)))


def pytest_runtest_logreport(report):
    """`make test` runs suites side by side, and repeats their failures at its end from this file."""
    if report.failed and (path := os.environ.get("ISERD_FAILURES")):
        with open(path, "a") as failures:
            failures.write(
                f"\n== {report.nodeid} failed in its {report.when}\n{report.longreprtext[-2000:]}\n"
            )


@pytest.fixture
def cleanup(request, tmp_path):
    """One stack for both machines: what started last ends first, so daemons go before their targets."""
    request.node.logs = tmp_path
    with contextlib.ExitStack() as stack:
        yield stack
    for log in tmp_path.glob("*.log"):
        assert not re.search(CRASH, log.read_text(errors="replace")), f"a crash is reported in {log}"


@pytest.fixture
def host(tmp_path, cleanup):
    return Host(tmp_path, cleanup)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.getbasetemp(), scaled(CHEAP_EMULATION, FULL_EMULATION))
    yield lab
    lab.halt()


@pytest.fixture
def guest(lab, tmp_path, cleanup):
    try:
        return Guest(lab, tmp_path, cleanup)
    except Unavailable as reason:
        pytest.skip(f"the lab cannot run: {reason}")


@pytest.fixture(scope="session")
def ceph(tmp_path_factory):
    """One cluster for a whole run. Each test makes its own images."""
    with contextlib.ExitStack() as stack:
        yield Ceph(Host(tmp_path_factory.mktemp("ceph"), stack))


@pytest.fixture
def peer(request):
    """The target that `harness.pairings.against` names."""
    return make_peer(request.param, request.getfixturevalue)


@pytest.fixture
def tgt(host):
    """tgt on the host, with one LUN, `tgt.disk`, and not yet started."""
    tgt = Tgt(host)
    tgt.disk = tgt.add()
    return tgt


@pytest.fixture
def bench(host):
    return Bench(host)


@pytest.fixture
def old():
    """The binary of an earlier release, which `make test-upgrade` builds."""
    return Path(os.environ["ISERD_OLD"]).resolve(strict=True)
