"""`iops_limit` and `bandwidth_limit`, and each initiator's statistics. The C tests have their accuracy."""

import time

import pytest
from harness import INITIATOR, TARGET, KiB, MiB, fio, kernel, pattern, scaled, wait_until
from harness.attached import FRONTENDS, LINK, Site
from harness.daemon import Daemon, export, finish, start_write, table
from harness.metrics import Metrics
from harness.raw import ABORT_TASK, GOOD, TEST_UNIT_READY, Raw
from harness.served import Served
from harness.srp import GUID, srp_target, srp_url

import nbd

ENGINE = table("[engine]", reactors=2)
# What may pass at once after a pause, with room for each client's own credit.
BURST_SECONDS = 0.2
TASK_SET_FULL = 0x28
TROUBLE = "WARN(?! without CAP_)|ERROR"


class Both:
    """One daemon in both roles, with the exports "data" and "other". `place` is where "data" is limited."""

    def __init__(self, host, place, scheme="iscsi", queues=1, **limits):
        self.place, self.queues = place, queues
        self.metrics = Metrics()
        self.target = srp_target(host, scheme, queues=queues)
        self.disk = self.target.add(1, 16 * MiB)
        self.target.add(2, 16 * MiB)
        self._lun = self.target.luns[1]
        self.daemon = Daemon(host, *self._sections(limits))
        self.uri = self.daemon.wait_up("data")
        self.daemon.wait_log("path is up", queues)
        wait_until(self.daemon.is_healthy, "both exports")

    def _sections(self, limits):
        def at(place):
            return limits if place == self.place else {}

        def url(lun):
            is_srp = self.target.schemes[0].startswith("srp")
            return srp_url(self.target, lun) if is_srp else self.target.url(lun=lun)

        self.target.luns[1] = self._lun | at("lun")
        self.target.keys["allow"] = [{"name": "*", **at("initiator")}]
        data = export("data", url(1), queues=self.queues, **at("export"))
        other = export("other", url(2), queues=self.queues)
        return ENGINE, self.metrics.section, str(self.target), data, other

    def limit(self, **limits):
        self.daemon.reload(*self._sections(limits))

    def limits_in_status(self):
        status = self.daemon.status()
        (target,) = status["targets"]
        parts = {"export": status["exports"], "lun": target["luns"], "initiator": target["statistics"]}
        return parts[self.place][0]["iops_limit"], parts[self.place][0]["bandwidth_limit"]

    def wait_throttled(self, limit, handle=None):
        def seconds():
            if handle:
                handle.poll(0)  # it sends the rest of its backlog only when asked
            return self.metrics.value(f"{self.place}_throttled_seconds_total", f'limit="{limit}"')

        before = seconds()
        wait_until(lambda: seconds() > before + 0.1, "the limit to bite")

    def assert_untroubled(self):
        assert "\niserd_problem_" not in self.metrics.page()
        assert not self.daemon.lines(f"{TROUBLE}|session of .* ended")


def assert_at_most(rate, count, ahead=0):
    """Of two readings. `ahead` is what may have passed the limit before the first, and ended after it."""
    start, before = time.monotonic(), count()
    wait_until(lambda: count() >= before + ahead + rate * scaled(0.5, 5), "I/O under the limit", 120)
    assert count() - before <= rate * (time.monotonic() - start + BURST_SECONDS) + ahead


@pytest.mark.parametrize(
    ("place", "scheme"), [("export", "iscsi"), ("lun", "iser+tcp"), ("initiator", "srp+tcp")]
)
def test_limits_come_change_and_go_under_load_on_two_queues(host, place, scheme):
    both = Both(host, place, scheme, queues=2)
    logins = both.daemon.lines("logged in to")

    def total(name):
        page = both.metrics.page().splitlines()
        return sum(float(line.split()[-1]) for line in page if line.startswith(f"iserd_lun_{name}_total"))

    halves = ("--bs=8k", "--numjobs=2", f"--offset_increment={8 * MiB}", "--group_reporting")
    with fio.Load(host, both.uri, *halves, size=8 * MiB, depth=16) as load:
        both.limit(iops_limit=400)
        assert both.limits_in_status() == (400, None)
        both.wait_throttled("iops")
        assert_at_most(400, lambda: total("operations"), ahead=32)
        both.limit(iops_limit=100_000, bandwidth_limit="2MB/s")
        assert "limited to 100000 IOPS and 1.9" in both.daemon.command("status").out
        both.wait_throttled("bandwidth")
        assert_at_most(2e6, lambda: total("bytes"), ahead=32 * 8 * KiB)
        both.limit()
        assert both.limits_in_status() == (None, None)
        load.wait_progress()
    assert both.daemon.lines("logged in to") == logins
    both.assert_untroubled()


@pytest.mark.parametrize(
    ("place", "scheme"), [("export", "iscsi"), ("lun", "iscsi"), ("lun", "iser+tcp"), ("lun", "srp+tcp")]
)
def test_a_backlog_holds_up_no_neighbour_and_ends_in_order_with_its_limit(host, place, scheme):
    both = Both(host, place, scheme, iops_limit=scaled(40, 30))
    handle = both.daemon.connect("data")
    blocks = 100
    writes = [start_write(handle, pattern(KiB, n), n % blocks * KiB) for n in range(scaled(4, 8) * blocks)]
    both.wait_throttled("iops", handle)
    other = both.daemon.connect("other")
    other.pwrite(pattern(MiB), 0)
    assert other.pread(MiB, 0) == pattern(MiB)
    both.limit()
    for write in writes:
        finish(handle, write)
    last = range(len(writes) - blocks, len(writes))
    assert both.disk.read(0, blocks * KiB) == b"".join(pattern(KiB, n) for n in last)
    assert len(both.daemon.lines("logged in to")) == 1


def test_a_request_that_waits_is_no_stall_outlasts_hold_and_does_not_delay_the_stop(host):
    target = Served(host)
    target.add()
    Daemon(host, str(target))
    metrics = Metrics()
    daemon = Daemon(host, metrics.section, export("data", target.url(), hold="0s", bandwidth_limit="64KiB"))
    handle = daemon.connect("data")
    # It would take eight minutes.
    read = handle.aio_pread(nbd.Buffer(32 * MiB), 0)
    waited = scaled(0.2, 7)
    wait_until(lambda: metrics.value("export_throttled_seconds_total") > waited, "the read to wait")
    assert not handle.aio_command_completed(read) and "\niserd_problem_" not in metrics.page()
    assert daemon.stop() == 0 and not daemon.lines(TROUBLE)


def test_pings_probes_aborts_and_a_new_login_pass_a_write_that_waits(host):
    target = Served(host)
    disk = target.add(bandwidth_limit="64KiB")
    Daemon(host, str(target))
    old = Raw(host, target).login()
    # It would take two minutes, so a second one is too many.
    first = old.write_command(0, 8 * MiB, pattern(512))
    old.send(first)
    assert old.write(0, pattern(512)).status == TASK_SET_FULL
    old.ping()
    assert old.run(TEST_UNIT_READY).status == GOOD
    assert old.manage(ABORT_TASK, first) == 0
    old.send(old.write_command(0, 8 * MiB, pattern(512)))
    old.ping()
    new = Raw(host, target).login()
    assert not old.wait_closed()
    assert new.read(0, 512) == disk.read(0, 512) == bytes(512)


def test_each_discovered_export_gets_the_limits(host):
    target = Served(host)
    target.add(1)
    target.add(2)
    Daemon(host, str(target))
    metrics = Metrics()
    daemon = Daemon(host, metrics.section, table("[[discover]]", portal=target.portal(), iops_limit=2))
    handles = [daemon.connect(f"{TARGET}/{lun}") for lun in (1, 2)]
    for _ in range(100):
        handles[0].aio_pread(nbd.Buffer(512), 0)
    wait_until(lambda: metrics.value("export_throttled_seconds_total", f'export="{TARGET}/1"'), "a wait")
    assert metrics.value("export_limit", f'export="{TARGET}/2"', 'limit="iops"') == 2
    assert metrics.value("export_throttled_seconds_total", f'export="{TARGET}/2"') == 0


def test_statistics_follow_each_initiator_through_its_sessions(host):
    odd = 'iqn.2026-01.test.lab:"odd"\\'
    target = Served(host, queues=2, allow=[INITIATOR, {"name": "*", "read_only": True}])
    target.add()
    metrics = Metrics()
    daemon = Daemon(host, ENGINE, metrics.section, str(target))

    def statistics():
        return {each["name"]: each for each in daemon.status()["targets"][0]["statistics"]}

    # The third login replaces the first.
    sessions = []
    for isid in (1, 2, 1):
        sessions.append(Raw(host, target, isid=isid).login())
        assert sessions[-1].write(0, pattern(4096)).status == GOOD
    stranger = Raw(host, target, odd).login()
    stranger.read(0, 8192)
    assert stranger.write(0, pattern(512)).status != GOOD
    found = statistics()
    assert found[INITIATOR]["sessions"] == 2
    assert found[INITIATOR]["write"] == {"operations": 3, "bytes": 3 * 4096, "errors": 0}
    assert found[odd]["read"] == {"operations": 1, "bytes": 8192, "errors": 0}
    assert found[odd]["write"] == {"operations": 1, "bytes": 0, "errors": 1}
    shown = daemon.command("top", "--interval", "100ms").out.partition("INITIATOR")[2].splitlines()[1:]
    assert {row.split()[0]: row.split()[-1] for row in shown} == {INITIATOR: "0", odd: "1"}

    for session in sessions:
        session.socket.close()
    wait_until(lambda: statistics()[INITIATOR]["sessions"] == 0, "the sessions to end")
    assert metrics.value("initiator_bytes_total", f'initiator="{INITIATOR}"', 'op="write"') == 3 * 4096
    (host.scratch / "page").write_text(metrics.page())
    assert not host.run("promtool check metrics <page").log

    target.keys["allow"] = [INITIATOR]
    daemon.reload(ENGINE, metrics.section, str(target))
    assert list(statistics()) == [INITIATOR]


@pytest.mark.parametrize("frontend", [pytest.param(FRONTENDS[0], marks=pytest.mark.soak), FRONTENDS[1]])
def test_an_attached_device_is_held_to_its_limit(host, guest, frontend):
    site = Site(host, guest, attach=True, frontend=frontend, iops_limit=100)
    job = f"fio --name=job --filename={LINK} --ioengine=libaio --direct=1 --iodepth=64 --rw=randwrite"
    report = guest.run(f"{job} --number_ios=150 --verify=xxhash --verify_state_save=0 --minimal").out
    fields = report.split(";")
    written_kib, milliseconds = int(fields[fio.Load.WRITTEN_KIB]), int(fields[fio.Load.WRITTEN_KIB + 3])
    assert 150 <= written_kib / 4 <= 100 * (milliseconds / 1000 + BURST_SECONDS)
    assert site.daemon.is_healthy() and site.device()["frontend"] == frontend


@pytest.mark.parametrize("transport", ["srp", pytest.param("tcp", marks=pytest.mark.soak)])
def test_linux_with_more_commands_than_a_limit_serves_in_time(guest, transport):
    """Most are set aside, and the last get TASK SET FULL."""
    guest.rdma("rxe")
    target = srp_target(guest, "srp" if transport == "srp" else "iscsi", allow=["*"])
    target.add(1)
    target.add(2)
    daemon = Daemon(guest, str(target))
    if transport == "srp":
        device = kernel.srp_login(guest, target.authority, GUID)
    else:
        device = kernel.OpenIscsi(guest, transport).login(target.authority, TARGET)
    target.luns[1]["bandwidth_limit"] = "64KiB"
    daemon.reload(str(target))

    def writes():
        return daemon.status()["targets"][0]["statistics"][0]["write"]["operations"]

    load = fio.Load(guest, device, "--bs=64k", size=4 * MiB)
    wait_until(lambda: writes() >= scaled(2, 45), "writes under the limit", 120)
    del target.luns[1]["bandwidth_limit"]
    daemon.reload(str(target))
    load.wait_progress()
    load.stop()
    assert guest.run(f"cat /sys/block/$(basename {device})/device/iotmo_cnt").out.strip() == "0x0"
    assert len(daemon.lines("logged in to")) == 1
