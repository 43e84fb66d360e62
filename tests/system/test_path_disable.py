"""`iserd path disable` and `iserd path enable`. tests/c/volume/route_drain_test.c has the core's races."""

import json
import signal

import pytest
from harness import TARGET, MiB, fio, pattern, scaled, wait_until
from harness.daemon import BINARY, Daemon, export, finish, is_done, start_write, table
from harness.metrics import Metrics
from harness.pairings import against
from harness.proxy import FLUSHES, Proxy, lister
from harness.sick import MEDIUM_ERROR, SILENCE, SickTarget
from test_alua import OPTIMIZED, STANDBY, Array

import nbd

DATA = pattern(4096)
ENGINE = table("[engine]", reactors=2)


def states(daemon, name="data"):
    (found,) = (each for each in daemon.status()["exports"] if each["name"] == name)
    return [path["state"] for path in found["paths"]]


def wait_states(daemon, *wanted, name="data"):
    wait_until(lambda: states(daemon, name) == list(wanted), f"the paths to be {wanted}")


def serve(host, *sections):
    daemon = Daemon(host, ENGINE, *sections)
    wait_until(daemon.is_healthy, "every path")
    return daemon


def path(daemon, *arguments, check=True):
    return daemon.command("path", *arguments, check=check)


def disable_in_background(daemon, *arguments):
    command = daemon.machine.spawn([BINARY, "path", "disable", *arguments, "--config", daemon.config])
    wait_until(lambda: "draining" in states(daemon), "the drain to begin")
    return command


def portal(proxy):
    return f"{proxy.address}:{proxy.port}"


def record(daemon):
    return daemon.state_dir / "disabled-paths.json"


def strand(proxy, handle, offset):
    """Holds the proxy's connections with a write of this client in them, and returns its cookie.

    A path is healthy before every queue has probed it, so the first tries may take another one.
    """

    def attempt():
        links = list(proxy.links)
        for link in links:
            link.hold()
        write = start_write(handle, DATA, offset)

        def is_held():
            return any(DATA in link.held for link in links)

        wait_until(lambda: is_held() or is_done(handle, write), "the write to leave")
        if is_held():
            return write
        release(proxy)
        return None

    return wait_until(attempt, "a write on that path")


def release(proxy):
    for link in proxy.links:
        if link.held is not None:
            link.release()


@pytest.fixture
def sick(host):
    return SickTarget(host, portals=2)


@pytest.fixture
def urls(sick):
    return [sick.url(portal=number) for number in (0, 1)]


@pytest.mark.parametrize(
    "keys",
    [*scaled([], [{}, {"balance": "queue-depth", "queues": 2}]), {"queues": 2}, {"durability": "replay"}],
    ids=str,
)
@against(*scaled(["tgt"], ["tgt", "own", "own-iwarp", "lio"]))
def test_each_portal_is_switched_off_in_turn_under_load(host, peer, keys):
    peer.add()
    proxies = [Proxy(host, peer.start()), Proxy(host, peer)]
    daemon = serve(host, export("data", *(peer.url(via=each) for each in proxies), hold=0, **keys))
    with (
        fio.Load(host, daemon.uri("data")) as load,
        fio.Load(host, daemon.uri("data"), "--offset=32M", "--bs=4k", "--fsync=16") as flushing,
    ):
        for proxy in proxies * scaled(1, 5):
            path(daemon, "disable", portal(proxy))
            proxy.down()
            load.wait_progress()
            flushing.wait_progress()
            assert daemon.is_healthy() and sorted(states(daemon)) == ["active", "disabled"]
            proxy.up()
            wait_until(
                lambda known=proxy: (
                    sum(not each.closed.is_set() for each in known.links) >= keys.get("queues", 1)
                ),
                "the logins",
            )
            path(daemon, "enable", portal(proxy), "--wait", "30s")
            wait_until(daemon.is_healthy, "every queue")
    assert not daemon.lines("unflushed|fenced|no path")


def test_it_waits_for_the_writes_of_every_queue_and_flushes_behind_them(host, sick, urls):
    daemon = serve(host, export("data", *urls, queues=2))
    handles = [daemon.connect("data"), daemon.connect("data")]

    def each_queue_uses_the_first_path():
        for handle in handles:
            handle.pread(512, 0)
        sessions = {each.session for each in sick.commands if each.is_read and each.portal == 0}
        sick.commands.clear()
        return len(sessions) == 2

    wait_until(each_queue_uses_the_first_path, "every queue's probe")
    sick.script = lambda command: SILENCE if command.is_write and command.portal == 0 else None
    writes = [start_write(handle, DATA, number * MiB) for number, handle in enumerate(handles)]
    wait_until(lambda: len(sick.waiting()) == 2, "both writes")
    sick.manage = lambda function, lun: SILENCE
    command = disable_in_background(daemon, urls[0])
    assert daemon.is_healthy()

    # Neither other I/O nor other commands wait for it.
    handles[0].pwrite(DATA, 2 * MiB)
    daemon.command("reload")
    assert command.running
    held = sick.waiting()
    for each in held:
        each.finish()
    assert command.wait() == 0 and states(daemon) == ["disabled", "active"]
    for handle, write in zip(handles, writes, strict=True):
        finish(handle, write)
    for write in held:
        # A path that lags may also get test READs.
        own = [
            each.op in FLUSHES
            for each in sick.commands
            if each.session is write.session and (each.is_write or each.op in FLUSHES)
        ]
        assert own == [False, True]
    assert sum(each.is_write for each in sick.commands) == 3


def test_a_path_that_hangs_has_its_commands_taken_back_and_the_wait_is_bounded(host, sick, urls):
    daemon = serve(host, export("data", *urls))
    handle = daemon.connect("data")
    sick.script = lambda command: SILENCE if command.is_write and command.portal == 0 else None
    write = start_write(handle, DATA, 0)
    wait_until(sick.waiting, "the write")
    late = path(daemon, "disable", urls[0], "--wait", "0", check=False)
    assert late.status == 1 and "run the command again" in late.log
    path(daemon, "disable", urls[0])
    finish(handle, write)
    assert not sick.waiting() and sick.read(0, 0, len(DATA)) == DATA


def test_a_path_that_has_gone_silent_under_load_is_closed_and_fenced(host, tgt):
    proxies = [Proxy(host, tgt.start()), Proxy(host, tgt)]
    urls = [tgt.url(via=each) for each in proxies]
    daemon = serve(host, export("data", *urls, queues=2, path_timeout="2s", quarantine="1h"))
    with fio.Load(host, daemon.uri("data")) as load:
        # The load may have only reads in flight, which need no fence.
        handle = daemon.connect("data")
        write = strand(proxies[0], handle, 32 * MiB)
        proxies[0].stall()
        path(daemon, "disable", urls[0])
        assert daemon.lines("is fenced") and states(daemon) == ["disabled", "active"]
        finish(handle, write)
        proxies[0].resume()
        release(proxies[0])
        load.wait_progress()


def test_a_flush_that_fails_during_the_drain_is_reported_to_the_command_and_the_client(host, sick, urls):
    daemon = serve(host, export("data", *urls))
    handle = daemon.connect("data")
    handle.pwrite(DATA, 0)
    sick.script = lambda command: MEDIUM_ERROR if command.op in FLUSHES and command.portal == 0 else None
    failed = path(daemon, "disable", urls[0], check=False)
    assert failed.status == 1 and "flush of its writes failed" in failed.log
    with pytest.raises(nbd.Error, match="Input/output error"):
        handle.flush()


def test_it_waits_for_a_fence_that_needs_the_portal(host, tgt):
    proxies = [Proxy(host, tgt.start()), Proxy(host, tgt)]
    first, second = proxies
    daemon = serve(host, export("data", *(tgt.url(via=each) for each in proxies), quarantine="1h"))
    handle = daemon.connect("data")
    first.links[-1].hold()
    write = start_write(handle, DATA, 0)
    wait_until(lambda: not is_done(handle, write) and DATA in first.links[-1].held, "the write to leave")
    second.refuse()
    first.refuse()
    first.links[-1].cut_client()
    wait_states(daemon, "down", "active")

    def obstacle():
        waiting = path(daemon, "disable", portal(second), "--force", "--wait", "300ms", check=False)
        assert waiting.status == 1, waiting.describe()
        return waiting.log

    wait_until(lambda: "writes in doubt" in obstacle(), "the drain to come to the fence")

    second.up()
    path(daemon, "disable", portal(second), "--force")
    assert daemon.lines("is fenced")
    path(daemon, "enable", portal(second))
    finish(handle, write)
    first.up()


def test_the_last_usable_path_needs_force(host, tgt):
    proxies = [Proxy(host, tgt.start()), Proxy(host, tgt)]
    daemon = serve(host, export("data", *(tgt.url(via=each) for each in proxies)))
    handle = daemon.connect("data")
    handle.pwrite(DATA, 0)
    assert "no other path that is enabled" in path(daemon, "disable", "--export", "data", check=False).log
    proxies[1].down()
    wait_states(daemon, "active", "down")
    refused = path(daemon, "disable", portal(proxies[0]), check=False)
    assert refused.status == 1 and "is down" in refused.log and "--force" in refused.log
    assert states(daemon) == ["active", "down"] and not record(daemon).exists()

    assert "no usable path" in path(daemon, "disable", portal(proxies[0]), "--force").log
    write = start_write(handle, DATA, MiB)
    assert daemon.status()["exports"][0]["state"] == "holding" and not is_done(handle, write)
    path(daemon, "enable", portal(proxies[0]))
    finish(handle, write)
    # The drain has flushed, so the stop at the test's end needs no path.
    path(daemon, "disable", "--export", "data", "--force")
    assert "cannot carry I/O" in path(daemon, "enable", portal(proxies[1])).log
    assert path(daemon, "enable", portal(proxies[1]), "--wait", "0", check=False).status == 1


@pytest.mark.parametrize("keys", [{}, {"queues": 2}], ids=str)
def test_when_all_paths_go_at_once_the_one_that_wrote_flushes_for_all(host, sick, urls, keys):
    daemon = serve(host, export("data", *urls, **keys))
    daemon.connect("data").pwrite(DATA, 0)
    sick.script = lambda command: SILENCE if command.op in FLUSHES else None
    command = disable_in_background(daemon, "--export", "data", "--force", "--wait", "20s")
    (flush,) = wait_until(sick.waiting, "the flush")
    flush.finish()
    assert command.wait() == 0 and states(daemon) == ["disabled", "disabled"]


def test_with_force_a_standby_group_is_activated(host, tgt):
    array = Array(host, tgt, OPTIMIZED, STANDBY)
    daemon = Daemon(host, export("data", *array.urls))
    with fio.Load(host, daemon.wait_up("data"), "--bs=4k", depth=4) as load:
        array.wait_probes(1, 1)
        assert "standby" in path(daemon, "disable", array.urls[0], check=False).log and not array.activated
        path(daemon, "disable", array.urls[0], "--force")
        wait_states(daemon, "disabled", "active")
        load.wait_progress()
    assert array.activated == [1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_it_outlasts_a_restart_and_its_portal_may_stay_off(host, tgt, number):
    proxies, metrics = [Proxy(host, tgt.start()), Proxy(host, tgt)], Metrics()
    urls = [tgt.url(via=each) for each in proxies]
    daemon = serve(host, metrics.section, export("data", *urls, queues=2, quarantine="1h"))
    daemon.connect("data").pwrite(DATA, 0)
    path(daemon, "disable", f"iscsi://{portal(proxies[0])}")
    proxies[0].down()
    daemon.stop(number)
    daemon.start()
    handle = daemon.connect("data")
    finish(handle, start_write(handle, DATA, 0))
    wait_until(daemon.is_healthy, "every queue")
    assert states(daemon) == ["disabled", "active"] and json.loads(record(daemon).read_text())["version"] == 1
    assert f"disabled {urls[0]}" in daemon.command("status").out and "(disabled)" in daemon.command("top").out
    label = f":{proxies[0].port}"
    assert [metrics.value(f"path_{name}", label) for name in ("disabled", "up", "healthy")] == [1, 0, 1]
    assert (
        metrics.value("export_disabled_paths") == 1
        and "iserd_problem_start_time_seconds{" not in metrics.page()
    )
    assert not daemon.lines("path is down")

    proxies[0].up()
    path(daemon, "enable", "--export", "data", "--wait", "30s")
    wait_states(daemon, "active", "standby")
    assert not record(daemon).exists()


def test_a_portal_covers_every_export_and_a_record_goes_with_its_path(host):
    sick = SickTarget(host, portals=2, luns=3)
    paths = {name: [sick.url(lun, 0), sick.url(lun, 1)] for lun, name in enumerate("abc")}
    paths["c"][0] = {"url": paths["c"][0], "source": "127.0.0.2"}

    def exports(**changed):
        return [export(name, *urls) for name, urls in (paths | changed).items() if urls]

    def changed(*arguments):
        return [
            (each["export"], each["state"])
            for each in json.loads(path(daemon, *arguments, "--json").out)["paths"]
        ]

    daemon, first = serve(host, *exports()), f"{sick.address}:{sick.ports[0]}"
    assert changed("disable", first, "--export", "a") == [("a", "disabled")]
    assert changed("disable", sick.url(2, 0), "from", "127.0.0.2") == [("c", "disabled")]
    assert changed("enable", "--source", "127.0.0.2", "--wait", "30s") == [("c", "active")]
    assert changed("disable", first) == changed("disable", first) == [(name, "disabled") for name in "abc"]
    for arguments, words in [
        (["192.0.2.1"], f"their portals are iscsi://{sick.address}"),
        ([first, "--export", "d"], 'no export "d"'),
        (["nfs://host"], "unknown transport"),
        ([first, "--wait", "2d"], "24 hours"),
    ]:
        refused = path(daemon, "disable", *arguments, check=False)
        assert refused.status == 1 and words in refused.log
    assert path(daemon, "disable", check=False).status == 2

    daemon.reload(ENGINE, *exports(a=paths["a"][1:], b=[]))
    wait_until(lambda: len(json.loads(record(daemon).read_text())["data"]) == 1, "two records to go")
    daemon.reload(ENGINE, *exports())
    for name in "ab":
        wait_states(daemon, "active", "standby", name=name)
    assert states(daemon, "c") == ["disabled", "active"]

    daemon.stop()
    daemon.configure(ENGINE, *exports(c=[]))
    daemon.start()
    wait_until(lambda: not record(daemon).exists(), "the last record to go")


def test_a_discovered_path_stays_disabled_while_it_is_not_listed(host, tgt):
    proxies, name = [Proxy(host, tgt.start()), Proxy(host, tgt)], f"{TARGET}/1"
    listing = {TARGET: proxies}
    daemon = Daemon(host, table("[[discover]]", portal=tgt.portal(lister(host, tgt, listing))))
    daemon.wait_up(name)
    wait_states(daemon, "active", "standby", name=name)
    path(daemon, "disable", portal(proxies[0]))
    for listed, expected in [(proxies[1:], ["active"]), (proxies, ["active", "disabled"])]:
        listing[TARGET] = listed
        daemon.stop()
        daemon.start()
        daemon.wait_up(name)
        wait_until(lambda wanted=expected: sorted(states(daemon, name)) == wanted, "the listed paths")
    daemon.reload()
    wait_until(lambda: not record(daemon).exists(), "the record to go")


def test_discovery_at_a_portal_that_is_disabled_is_no_problem(host, tgt):
    listing = {}
    listing[TARGET] = portals = [lister(host, tgt.start(), listing), lister(host, tgt, listing)]
    daemon = Daemon(host, *(table("[[discover]]", portal=tgt.portal(each)) for each in portals))
    daemon.wait_up(f"{TARGET}/1")
    wait_states(daemon, "active", "standby", name=f"{TARGET}/1")
    path(daemon, "disable", portal(portals[0]))
    portals[0].down()
    daemon.stop()
    daemon.start()
    wait_until(daemon.is_healthy, "the other portal")
    assert [each["state"] for each in daemon.status()["discovery"]] == ["disabled", "up"]
