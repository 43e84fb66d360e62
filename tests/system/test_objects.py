"""Exports, targets and LUNs that commands add and remove."""

import itertools
import json
import re
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import INITIATOR, TARGET, MiB, fio, pattern, recipes, scaled, scsi, wait_until
from harness.attached import LINK, load_drivers
from harness.bench import OTHER
from harness.daemon import BINARY, ONE_WAY, Daemon, export, table
from harness.fleet import Fleet
from harness.machine import free_port
from harness.proxy import IscsiProxy, Pdu, Proxy
from harness.served import Served

import nbd

REFUSED, NOT_USABLE = 1, 3
DATA = pattern(512)


@pytest.fixture
def fleet(host):
    fleet = Fleet(host)
    fleet.add_target()
    return fleet


def refusal(daemon, *arguments, status=REFUSED):
    done = daemon.command(*arguments, check=False)
    assert done.status == status, done.describe()
    return done.log


def report(daemon, *arguments):
    return json.loads(daemon.command(*arguments, "--json").out)


def luns(daemon):
    return {lun["lun"]: lun["size"] for target in daemon.status()["targets"] for lun in target["luns"]}


def test_a_command_again_changes_nothing_and_other_settings_are_refused(fleet):
    server, client, url = fleet.server, fleet.client, f"{fleet.portal}/{TARGET}/1"
    lun = ["lun", "add", TARGET.upper(), 1, "--path", fleet.store("a")]
    cases = [
        (server, ["target", "add", f"{TARGET}2", "--listen", fleet.portal], ["--set", "crc=false"]),
        (server, ["target", "allow", TARGET, OTHER], ["--read-only"]),
        (server, [*lun, "--size", "1MiB"], ["--set", "write_cache=false"]),
        (client, ["export", "add", "a", url, "--wait", "60s"], ["--set", "hold=forever"]),
    ]
    for daemon, command, other in cases:
        assert [report(daemon, *command)["changed"] for _ in range(2)] == [True, False]
        assert "--replace" in refusal(daemon, *command, *other)
        assert not report(daemon, *command)["changed"]
    handle = client.connect("a")
    assert not report(server, *lun, "--size", "1024 KiB")["changed"]
    for daemon, command, other in cases:
        assert report(daemon, *command, *other, "--replace")["changed"]
        assert not report(daemon, *command, *other)["changed"]
    handle.pwrite(DATA, 0)
    assert report(client, "export", "list") == [
        {"object": {"kind": "export", "name": "a"}, "settings": {"paths": [url], "hold": "forever"}}
    ]

    for daemon, *command in [
        (client, "export", "remove", "a"),
        (server, "lun", "remove", TARGET, 1),
        (server, "target", "deny", TARGET, OTHER),
        (server, "target", "remove", TARGET),
    ]:
        assert [report(daemon, *command)["changed"] for _ in range(2)] == [True, False]
    assert fleet.store("a").read_bytes()[:512] == DATA and not client.socket.exists()
    assert [each["object"] for each in report(server, "target", "list")] == [
        {"kind": "target", "name": f"{TARGET}2"}
    ]


def test_a_name_belongs_to_one_source(host, fleet):
    server, client, url = fleet.server, fleet.client, f"{fleet.portal}/{TARGET}"
    fleet.add_volume("a", 1)
    (host.shared / "conf.d").mkdir()
    (host.shared / "conf.d/b.toml").write_text(export("b", f"{url}/2"))
    client.config.write_text('include = ["conf.d/*.toml"]\n' + client.config.read_text())
    client.command("reload")
    assert list(client.paths()) == ["a", "b"]
    for command in (["add", "b", f"{url}/2"], ["remove", "b"]):
        assert "is in the config" in refusal(client, "export", *command)
    assert "b.toml:3" in refusal(client, "export", "add", "c", f"{url}/2")
    assert "LUN 1 of" in refusal(server, "lun", "add", TARGET, 2, "--path", fleet.store("a"))
    assert "did you mean" in refusal(server, "lun", "add", TARGET[:-1], 2, "--size", "1MiB")

    (host.shared / "conf.d/a.toml").write_text(export("a", f"{url}/3"))
    for command in ("check", "reload"):
        assert re.search(r"a\.toml:2: .* which a command added \(/.*\.json\)", refusal(client, command))
    assert client.paths()["a"] == [f"{url}/1"]


def test_a_refused_command_leaves_no_trace(host, fleet):
    server, client = fleet.server, fleet.client
    taken = host.cleanup.enter_context(socket.create_server((host.address, free_port())))
    portal, url = "iscsi://{}:{}".format(*taken.getsockname()), f"{fleet.portal}/{TARGET}/1"
    before = report(server, "target", "list")
    for daemon, command, words in [
        (server, ["target", "add", f"{TARGET}2", "--listen", portal], "cannot listen"),
        (server, ["target", "add", "store", "--listen", fleet.portal], "iqn."),
        (server, ["target", "allow", TARGET, OTHER, "--luns", "0=7"], "LUN 7"),
        (server, ["lun", "add", TARGET, 1, "--size", "1000"], "whole number"),
        (server, ["lun", "add", TARGET, 1, "--size", "1MiB", "--set", "id=2"], "not a setting"),
        (client, ["export", "add", "a", url, "--set", "hodl=1"], "did you mean `hold`"),
        (client, ["export", "add", "a\nb", url], r"a\nb"),
        (client, ["export", "add", "a", url, "--socket", "s", "--socket-owner", "no-such-user"], "no-such"),
    ]:
        assert words in refusal(daemon, *command)
    assert report(server, "target", "list") == before and not luns(server)
    assert report(client, "export", "list") == [] and not client.socket.exists()


def test_wait_gives_the_cause_and_answers_for_its_own_object(host, fleet):
    server, client = fleet.server, fleet.client
    missing = ["lun", "add", TARGET, 2, "--path", fleet.store("late")]
    assert "does not exist" in refusal(server, *missing, "--wait", "100ms", status=NOT_USABLE)
    dead = ["export", "add", "dead", f"iscsi://{host.address}:{free_port()}/{TARGET}/1"]
    wait_until(lambda: "refused" in refusal(client, *dead, "--wait", "100ms", status=NOT_USABLE), "the cause")
    failed = json.loads(client.command(*dead, "--wait", "0", "--json", check=False).out)
    assert not failed["changed"] and "refused" in failed["obstacles"][-1]

    fleet.add_volume("a", 1)
    assert client.read("a") == bytes(512)
    for daemon, good, bad in [(client, "a", "dead"), (server, f"{TARGET}/1", f"{TARGET}/2")]:
        assert report(daemon, "status", good)["healthy"]
        for name in ([bad], [bad, "--wait", "50ms"], []):
            refusal(daemon, "status", *name, status=NOT_USABLE)
    assert [each["name"] for each in report(client, "status", "a")["exports"]] == ["a"]
    assert 'did you mean "dead"' in refusal(client, "status", "deed")

    waiting = host.spawn([BINARY, "status", TARGET, "--wait", "500000000000y", "--config", server.config])
    fleet.store("late").write_bytes(bytes(MiB))
    assert waiting.wait() == 0 and luns(server) == {1: MiB, 2: MiB}


def test_reload_waits_for_its_own_change(host, tgt):
    proxy, dead = Proxy(host, tgt.start()), f"iscsi://{host.address}:{free_port()}/{TARGET}/1"
    broken = export("broken", dead.replace(TARGET, f"{TARGET}2"))
    daemon = Daemon(host, broken)

    def reload(*sections, time="60s"):
        daemon.configure(broken, *sections)
        return daemon.command("reload", "--wait", time, check=False)

    proxy.down()
    assert reload(export("data", tgt.url(via=proxy)), time="100ms").status == NOT_USABLE
    proxy.up()
    assert reload(export("data", tgt.url(via=proxy), hold=9)).status == 0 and daemon.read("data")
    added = reload(export("data", tgt.url(via=proxy), dead), time="100ms")
    assert added.status == NOT_USABLE and f"path {dead}" in added.log and "broken" not in added.log
    assert reload(table("[[discover]]", portal=tgt.portal())).status == 0
    assert daemon.status()["exports"][1]["state"] == "up"


def test_secrets_come_from_files_or_standard_input_and_are_never_shown(host):
    daemon, portal = Daemon(host), f"iscsi://{host.address}:{free_port()}"
    flags = ONE_WAY.flags(host)
    daemon.command("target", "add", TARGET, "--listen", portal, *flags)
    flags[-1].unlink()
    daemon.command("target", "allow", TARGET, "*")
    assert "can still log in" in daemon.command("target", "deny", TARGET, OTHER).log
    daemon.command("lun", "add", TARGET, 1, "--path", "disk", "--size", "1MiB")
    add = ["export", "add", "a", f"{portal}/{TARGET}/1", "--user", ONE_WAY.user]

    def piped(secret, *more):
        command = shlex.join(map(str, [BINARY, *add, "--secret-file", "-", "--config", daemon.config, *more]))
        return host.run(f"echo {secret} | {command}", check=False)

    outputs = [piped("a-wrong-secret-1", "--wait", "200ms")]
    assert outputs[0].status == NOT_USABLE
    outputs += [piped(ONE_WAY.secret), piped(ONE_WAY.secret, "--replace", "--wait", "60s")]
    outputs += [daemon.command(*add, "--set", f"chap.secret={ONE_WAY.secret}", check=False)]
    outputs += [daemon.command(*add, "--secret-file", ONE_WAY.secret, check=False)]
    assert [each.status for each in outputs[1:]] == [REFUSED, 0, REFUSED, REFUSED]
    outputs += [
        daemon.command(kind, "list", *form) for kind in ("export", "target") for form in ([], ["--json"])
    ]
    assert ONE_WAY.secret not in "".join(each.out + each.log for each in outputs) + daemon.log
    assert {each.stat().st_mode & 0o777 for each in (daemon.state_dir / "objects").iterdir()} == {0o600}

    assert daemon.stop() == 0
    daemon.start()
    daemon.command("status", "--wait", "60s")
    assert (host.scratch / "disk").stat().st_size == MiB


def test_a_lun_grows_under_its_export_and_never_shrinks(host, fleet):
    server = fleet.server
    fleet.add_volume("a", 1)
    resize = ["lun", "resize", TARGET, 1]
    assert [report(server, *resize, "2MiB")["changed"] for _ in range(2)] == [True, False]
    # The target tells of the new size in its answer to the next command.
    assert fleet.client.read("a") and fleet.client.connect("a").get_size() == 2 * MiB
    assert "never shrinks" in refusal(server, *resize, "1MiB")
    host.run(["truncate", "-s", "3M", fleet.store("a")])
    assert "has 3 MiB" in server.command(*resize).out

    host.run(["truncate", "-s", "1M", fleet.store("fixed")])
    server.command("lun", "add", TARGET, 2, "--path", fleet.store("fixed"), "--read-only")
    assert "cannot enlarge" in refusal(server, "lun", "resize", TARGET, 2, "2MiB")
    assert server.is_healthy() and server.stop() == 0
    server.start()
    assert luns(server) == {1: 3 * MiB, 2: MiB}


def test_a_store_keeps_its_identity_and_a_new_file_of_its_name_gets_another(fleet):
    def identity():
        return report(fleet.client, "status", "a")["exports"][0]["identity"]

    fleet.add_volume("a", 1)
    first = identity()
    fleet.remove_volume("a", 1)
    fleet.add_volume("a", 2)
    assert identity() == first
    fleet.remove_volume("a", 2)
    fleet.store("a").rename(fleet.store("away"))
    fixed = ["lun", "add", TARGET, 3, "--path", fleet.store("a"), "--size", "1MiB", "--serial", "known"]
    assert "is now missing" in fleet.server.command(*fixed).log
    fleet.server.command("lun", "remove", TARGET, 3)
    fleet.add_volume("a", 2)
    assert identity() != first
    fleet.remove_volume("a", 2)
    fleet.store("away").rename(fleet.store("a"))
    fleet.add_volume("a", 2)
    assert identity() == first


def test_commands_add_to_a_target_of_the_config(host, bench):
    bench.restart()
    daemon = bench.daemon
    daemon.command("lun", "add", TARGET, 12, "--size", "2MiB")
    guest = "iqn.2026-01.test.lab:guest"
    daemon.command("target", "allow", TARGET, guest, "--luns", "1=12", "--from", "127.0.0.0/8")
    daemon.command("reload")
    assert scsi.capacity(bench.login(guest)) != scsi.capacity(bench.login())
    assert guest in refusal(daemon, "lun", "remove", TARGET, 12)
    daemon.command("target", "deny", TARGET, guest)
    assert {each["name"] for each in daemon.status()["targets"][0]["initiators"]} == {INITIATOR}
    assert "no such target" in daemon.reload().log
    daemon.reload(str(bench.target))
    assert list(luns(daemon)) == [1, 12]


def test_a_removal_fails_if_the_target_has_not_confirmed_the_writes(host, tgt):
    proxy, daemon = Proxy(host, tgt.start()), Daemon(host)
    daemon.command("export", "add", "a", tgt.url(via=proxy), "--set", "hold=0", "--wait", "60s")
    daemon.connect("a").pwrite(DATA, 0)
    proxy.down()
    assert "has not confirmed" in refusal(daemon, "export", "remove", "a")
    assert daemon.paths() == {}


def test_many_commands_at_once_all_succeed(fleet):
    numbers = range(scaled(24, 200))
    with ThreadPoolExecutor(len(numbers)) as pool:
        list(pool.map(lambda number: fleet.add_volume(f"v{number}", number), numbers))
        assert len(fleet.client.paths()) == len(numbers) and fleet.client.is_healthy()
        list(pool.map(lambda number: fleet.remove_volume(f"v{number}", number), numbers))
    assert not luns(fleet.server)


def test_volumes_come_and_go_beside_one_under_load(host, fleet):
    numbers = range(1, scaled(34, 1000) + 1)
    fleet.add_volume("busy", 0, size="16MiB")
    with fio.Load(host, fleet.client.uri("busy"), "--bs=4k", "--rate_iops=500") as load:
        for number in numbers:
            fleet.add_volume(f"v{number}", number)
        load.wait_progress()

        # With this many, the paths' probes are put off. A client still reaches no other disk.
        handle = fleet.client.connect("v1")
        handle.pwrite(DATA, 0)
        swap = ["lun", "add", TARGET, 1, "--size", "1MiB", "--replace", "--path"]
        fleet.server.command(*swap, fleet.store("other"))
        with pytest.raises(nbd.Error):
            handle.pwrite(DATA, 0)
        assert fleet.store("other").read_bytes() == bytes(MiB)
        fleet.server.command(*swap, fleet.store("v1"))
        fleet.client.command("status", "v1", "--wait", "60s")

        for number in numbers:
            fleet.remove_volume(f"v{number}", number)
        load.wait_progress()
    assert len(fleet.client.lines("path is up")) == 1
    assert all(fleet.store(f"v{number}").exists() for number in numbers)


def test_among_many_luns_of_tgt_an_idle_export_is_checked_only_before_its_next_write(host, tgt):
    inquiry, write = 0x12, 0x2A
    disks = {lun: tgt.add(lun=lun, size=MiB) for lun in range(2, 41)}
    proxy = IscsiProxy(host, tgt.start())
    daemon = Daemon(host, *(export(f"v{lun}", tgt.url(lun=lun, via=proxy)) for lun in (1, 2)))
    busy, idle, new_luns = daemon.connect("v1"), daemon.connect("v2"), itertools.count(41)

    def sent_to_idle():
        return [pdu.cdb[0] for pdu in proxy.sent(Pdu.COMMAND) if pdu.header[9] == 2]

    def is_put_off():
        tgt.admin("-m", "logicalunit", "-o", "new", "-t", 1, "-l", next(new_luns), "-b", host.disk(MiB))
        proxy.seen.clear()
        # This read meets the news, and waits for the probe that follows.
        busy.pread(512, 0)
        was_left_alone = not sent_to_idle()
        idle.pwrite(DATA, 0)
        return was_left_alone and inquiry in itertools.takewhile(lambda code: code != write, sent_to_idle())

    # The first change after a quiet time has every LUN probed in full.
    wait_until(is_put_off, "a change whose probes are put off")
    assert disks[2].path.read_bytes()[:512] == DATA and daemon.is_healthy()


def test_the_recipe_provisions_a_volume(host):
    server, client = Daemon(host), Daemon(host)
    portal = f"iser+tcp://{host.address}:{free_port()}"
    (host.scratch / "secret").write_text("a-long-enough-secret\n")
    examples = {
        "iser://192.0.2.1": portal,
        "iqn.2026-01.com.example:host1": INITIATOR,
        "/srv/volumes": host.scratch,
        "/run/iserd": host.scratch,
        "/etc/iserd/host1.secret": host.scratch / "secret",
        "libvirt-qemu": "root",
    }
    steps = recipes.blocks("Provision volumes from a script", examples)
    for daemon, script in zip([server, server, client, server, client, server], steps, strict=True):
        for _ in range(2):
            host.run(f'iserd() {{ {BINARY} "$@" --config {daemon.config}; }}\n{script}')
        if "export add" in script:
            fio.verify(host, f"nbd+unix:///?socket={host.scratch}/vm7.sock", size=4 * MiB)
    assert not luns(server) and not client.paths() and (host.scratch / "vm7.img").stat().st_size == 20 << 30


def test_an_attached_device_is_there_when_the_wait_ends_and_keeps_its_export_while_in_use(host, guest):
    target = Served(host, address=guest.host_address)
    target.add()
    Daemon(host, str(target))
    load_drivers(guest)
    daemon = Daemon(guest)
    daemon.command("export", "add", "data", target.url(), "--attach", "--wait", "60s")
    holder = guest.spawn(f"exec 3<{LINK}; echo holding >&2; exec sleep 600")
    holder.wait_log("holding")
    assert "is open in process" in refusal(daemon, "export", "remove", "data")
    daemon.kill()
    daemon.start()
    daemon.command("status", "data", "--wait", "60s")
    holder.kill()
    daemon.command("export", "remove", "data")
    guest.run(f"! test -L {LINK}")
