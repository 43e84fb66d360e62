"""Discovery joins only portals that lead to one disk, and a name stays with its disk."""

import json
import time
import tomllib

import pytest
from harness import INITIATOR, TARGET, MiB, pattern, wait_until
from harness.daemon import Daemon, iserd, table
from harness.proxy import Proxy, lister
from harness.tgt import Tgt

import nbd

PLAIN = f"{TARGET}/1"


def two_servers(host, default_identities):
    """They have one target name and one size, and each disk starts with its own pattern."""
    servers = [Tgt(host), Tgt(host)]
    for seed, server in enumerate(servers):
        server.default_identities = default_identities
        server.add(size=MiB).path.write_bytes(pattern(512, seed))
        server.start()
    return servers


def section(server, via=None):
    return table("[[discover]]", portal=server.portal(via), hold="0s")


def apart(server):
    return f"{PLAIN}@{server.address}:{server.port}"


def listed_with(host, server, *others):
    """A portal of `server` whose discovery names itself, and those others too."""
    portals = list(others)
    portals.insert(0, proxy := lister(host, server, {TARGET: portals}))
    return proxy


@pytest.mark.parametrize("default_identities", [True, False])
@pytest.mark.parametrize("listed_by", ["two sections", "one answer"])
def test_two_servers_with_one_target_name_stay_apart(host, default_identities, listed_by):
    first, second = two_servers(host, default_identities)
    if listed_by == "two sections":
        portal, sections = first, [section(first), section(second)]
    else:
        portal = listed_with(host, first, second)
        sections = [section(first, portal)]
    began = time.monotonic()
    daemon = Daemon(host, *sections)
    wait_until(lambda: len(daemon.paths()) == 2, "both exports")
    names = [PLAIN, apart(second)]
    if apart(portal) in daemon.paths():
        assert time.monotonic() - began >= 1, "the plain name is kept for the first portal for a second"
        names = [apart(portal), PLAIN]
    handles = [daemon.connect(name) for name in names]
    assert [handle.pread(512, 0) for handle in handles] == [pattern(512, 0), pattern(512, 1)]
    why = "tgt's default" if default_identities else "another disk"
    assert len(daemon.lines(f"WARN.*apart from.*{why}")) == 1
    assert [len(paths) for paths in daemon.paths().values()] == [1, 1]

    first.stop()
    with pytest.raises(nbd.Error):
        handles[0].pread(512, 0)
    assert handles[1].pread(512, 0) == pattern(512, 1)


def test_portals_that_turn_out_to_have_one_disk_keep_both_names(host):
    server = two_servers(host, default_identities=False)[0]
    proxy = Proxy(host, server)
    first = listed_with(host, server, proxy)
    daemon = Daemon(host, section(server, first))
    stored = daemon.state_dir / "discovery/names.json"
    wait_until(lambda: stored.exists() and PLAIN in stored.read_text(), "the name to be saved")
    assert daemon.stop() == 0
    record = json.loads(stored.read_text())
    owner = record["data"][PLAIN] | {"identity": None}
    for name, via in [(PLAIN, first), (apart(proxy), proxy)]:
        record["data"][name] = owner | {"portals": [server.portal(via)]}
    stored.write_text(json.dumps(record))
    daemon.start()
    wait_until(lambda: [len(paths) for paths in daemon.paths().values()] == [2], "one export")
    for name in (PLAIN, apart(proxy)):
        wait_until(lambda name=name: daemon.read(name) == pattern(512, 0), f"{name} to open")


@pytest.mark.parametrize("default_identities", [True, False])
def test_a_name_does_not_pass_to_another_server_at_a_restart_or_a_reload(host, default_identities):
    first, second = two_servers(host, default_identities)
    portal = listed_with(host, first)
    daemon = Daemon(host, section(first, portal))
    daemon.wait_up(PLAIN)
    wait_until((daemon.state_dir / "discovery/names.json").exists, "the name to be saved")
    assert daemon.stop() == 0
    portal.down()
    daemon.configure(section(second), section(first, portal))
    daemon.start()
    handle = daemon.connect(apart(second))
    assert list(daemon.paths()) == [apart(second)]

    portal.up()
    wait_until(lambda: PLAIN in daemon.paths() and daemon.is_healthy(), "the first server's export")
    assert daemon.connect(PLAIN).pread(512, 0) == pattern(512, 0)
    daemon.reload(section(second))
    assert list(daemon.paths()) == [apart(second)]
    assert handle.pread(512, 0) == pattern(512, 1)


def test_two_sections_that_lead_to_one_disk_make_one_export(host, tgt):
    proxies = [listed_with(host, tgt.start()), listed_with(host, tgt)]
    daemon = Daemon(host, *(section(tgt, proxy) for proxy in proxies))
    expected = {PLAIN: [tgt.url(via=proxy) for proxy in proxies]}
    wait_until(lambda: daemon.paths() == expected and daemon.is_healthy(), "both paths")
    assert daemon.stop() == 0
    proxies[0].down()
    daemon.start()
    daemon.connect(PLAIN).pwrite(pattern(512), 0)


def test_a_listed_portal_that_is_down_is_shown_as_a_path(host, tgt):
    dead = Proxy(host, tgt.start())
    dead.down()
    asked = listed_with(host, tgt, dead)
    daemon = Daemon(host, section(tgt, asked))
    daemon.wait_up(PLAIN)
    assert daemon.paths() == {PLAIN: [tgt.url(via=asked), tgt.url(via=dead)]}


@pytest.mark.parametrize(("default_identities", "paths"), [(True, 1), (False, 2)])
def test_a_printed_config_joins_paths_only_on_a_unique_identity(host, default_identities, paths):
    first, second = two_servers(host, default_identities)
    portal = first.portal(listed_with(host, first, second))
    done = iserd(host, "discover", portal, "--toml", "--initiator-name", INITIATOR)
    (export,) = tomllib.loads(done.out)["export"]
    assert len(export["paths"]) == paths and export["identity"]
    assert bool(done.lines("tgt's default.*scsi_id")) == default_identities
