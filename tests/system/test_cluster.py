"""Two hosts with two paths each share a LUN, and one fences the other with the fence agent."""

import errno
import functools
import re
import shlex
from xml.etree import ElementTree

import pytest
from harness import KiB, fio, pattern, recipes, wait_until
from harness.cluster import Node, agent, port_ids, run_agent
from harness.daemon import BINARY, Daemon, finish, start_write
from harness.lio import Lio, LioSrp
from harness.own import OwnTarget
from harness.proxy import Proxy
from harness.srp import srp_target, srp_url

import nbd

OLD, NEW, LATE = (pattern(4 * KiB, seed) for seed in range(3))
LAB, SOAK = pytest.mark.lab, pytest.mark.soak


def start_target(request, host, name):
    """Returns its disk, and what makes a node of it."""
    kind, scheme = name.split()
    machine = host if kind == "own" else request.getfixturevalue("guest")
    if kind == "lio" and scheme != "iscsi":
        machine.rdma("siw")
    if (kind, scheme) == ("own", "srp+tcp"):
        peer = srp_target(host, scheme, allow=["*"])
        disk = peer.add()
        Daemon(host, str(peer))
        return disk, functools.partial(Node, host, peer, url=functools.partial(srp_url, peer))
    if scheme == "srp+tcp":
        peer = LioSrp(machine, scheme, port_ids(1) + port_ids(2), machine.address6)
    else:
        peer = {"own": OwnTarget, "lio": Lio}[kind](machine, scheme)
    disk = peer.add()
    return disk, functools.partial(Node, host, peer.start())


def succeed(process, line):
    assert (process.status, process.out) == (0, line + "\n"), process.describe()


@pytest.mark.parametrize(
    ("target", "queues"),
    [
        ("own iscsi", 1),
        ("own iser+tcp", 2),
        pytest.param("own iscsi", 2, marks=SOAK),
        pytest.param("lio iscsi", 2, marks=LAB),
        pytest.param("lio iscsi", 1, marks=[LAB, SOAK]),
        pytest.param("lio iser+tcp", 1, marks=[LAB, SOAK]),
    ],
)
def test_no_write_of_a_fenced_host_lands(request, host, target, queues):
    disk, node = start_target(request, host, target)
    survivor, victim = node(1, queues=queues), node(2, queues=queues)
    # The victim holds the reservation, so the survivor has to take that over too.
    for each in (victim, survivor):
        succeed(each.agent("on", each), "Success: Powered ON")
        each.write(OLD)
    sessions = 2 * queues
    # A queue that was still probing a path registers there by itself.
    wait_until(lambda: survivor.registrations() == {"0x1": sessions, "0x2": sessions}, "every session's key")
    succeed(survivor.agent("status", victim), "Status: ON")

    # One path is down during the preemption, and a write is on its way on the other.
    victim.proxies[1].down()
    victim.wait_paths(1)
    client = victim.clients()[0]
    client.pwrite(OLD, 0)
    links = [link for link in victim.proxies[0].links if not link.closed.is_set()]
    for link in links:
        link.hold()
    write = start_write(client, LATE, 0)
    wait_until(lambda: client.poll(0) is None or any(link.held for link in links), "the write to be sent")
    succeed(survivor.agent("off", victim), "Success: Powered OFF")
    survivor.write(NEW)
    for link in links:
        link.release()
    with pytest.raises(nbd.Error) as failure:
        finish(client, write)
    assert failure.value.errnum == errno.EPERM

    def expect_fenced():
        victim.wait_paths()
        victim.expect_refused_writes()
        assert "another host has preempted this host's key 0x2, and 0x1 held" in victim.wait_fenced()
        assert survivor.registrations() == {"0x1": sessions}
        assert disk.read(0, len(NEW)) == NEW

    victim.proxies[1].up()
    expect_fenced()
    for proxy in victim.proxies:
        proxy.cut()
    victim.wait_log("path is down", 3 * queues)
    expect_fenced()
    for end in (victim.stop, victim.kill):
        end()
        victim.start()
        expect_fenced()
    shown = victim.command("status", check=False)
    assert shown.status == 3 and "fenced: writes fail, since another host has preempted" in shown.out
    assert (survivor.agent("status", victim).status, victim.agent("off", survivor).status) == (2, 1)

    # The survivor still has both paths, whichever holds the reservation.
    for proxy in survivor.proxies:
        with fio.Load(host, survivor.uri("data"), "--bs=4k", "--offset=1m", depth=4) as load:
            proxy.down()
            load.wait_progress()
        proxy.up()
        survivor.wait_paths()

    succeed(victim.agent("on", victim), "Success: Powered ON")
    victim.write(LATE)
    assert disk.read(0, len(LATE)) == LATE
    assert not any(each["cause"] == "fenced" for each in victim.export_status()["problems"])


@pytest.mark.parametrize("target", ["own srp+tcp", pytest.param("lio srp+tcp", marks=[LAB, SOAK])])
def test_the_channels_of_an_srp_path_are_fenced_as_one(request, host, target):
    disk, node = start_target(request, host, target)
    survivor, victim = node(1, queues=2), node(2, queues=2)
    for each in (victim, survivor):
        succeed(each.agent("on", each), "Success: Powered ON")
        each.write(NEW)
    assert survivor.registrations() == {"0x1": 2, "0x2": 2}
    succeed(survivor.agent("off", victim), "Success: Powered OFF")
    survivor.write(NEW)
    victim.expect_refused_writes()
    victim.kill()
    victim.start()
    victim.wait_paths()
    victim.expect_refused_writes()
    assert "preempted" in victim.wait_fenced() and survivor.registrations() == {"0x1": 2}
    assert disk.read(0, len(NEW)) == NEW


def test_the_recipe(host):
    """A function stands in for pcs. It keeps the parameters, and runs the agent as Pacemaker does."""
    peer = OwnTarget(host)
    disk = peer.add()
    peer.start()
    nodes, heading = {}, "A cluster of two nodes"
    for name in ("node1", "node2"):
        urls = {
            f"iser://192.0.2.{at}/iqn.2026-01.com.example:store/1": peer.url(via=Proxy(host, peer))
            for at in (1, 2)
        }
        config, *_ = recipes.blocks(heading, {**urls, "attach = true": ""})
        nodes[name] = Daemon(host, config, initiator={"name": f"iqn.2026-01.test.lab:{name}"})
    _, create, fence, look, unfence = recipes.blocks(heading)

    def run(name, script, check=True):
        tools = f"""
            iserd() {{ {BINARY} "$@" --config {nodes[name].config}; }}
            pcs() {{ printf '%s\\n' "$@"; }}
        """
        return host.run(tools + script, check=check)

    words = run("node1", create).out.splitlines()
    assert words[:4] == ["stonith", "create", "disks", agent(host).name] and "provides=unfencing" in words
    parameters = dict(word.split("=") for word in words[4 : words.index("meta")])
    keys = dict(pair.split(":") for pair in parameters.pop("pcmk_host_map").split(";"))

    def pacemaker(on, action, name):
        done = run_agent(
            host, action=action, nodename=name, plug=keys[name], config=nodes[on].config, **parameters
        )
        assert done.status == 0, done.describe()

    for name in nodes:
        pacemaker(name, "on", name)
    client = nodes["node2"].connect("shared")
    client.pwrite(OLD, 0)
    client.flush()
    assert run("node1", fence).out.split() == ["stonith", "fence", "node2"]
    pacemaker("node1", "off", "node2")
    with pytest.raises(nbd.Error):
        client.pwrite(LATE, 0)
    shown = run("node2", look, check=False)
    assert re.search(r"this host +fenced since .*preempted", shown.out) and shown.status == 3
    assert disk.read(0, len(OLD)) == OLD
    run("node2", unfence)
    client.pwrite(NEW, 0)


def test_the_agents_metadata_and_exit_statuses(host):
    def flags(*words):
        return host.run([agent(host), *words], check=False)

    root = ElementTree.fromstring(run_agent(host, action="metadata").out)
    assert root.get("name") == "fence_iserd" and "PREEMPT AND ABORT" in root.findtext("longdesc")
    actions = {each.get("name"): each.attrib for each in root.iter("action")}
    assert set(actions) == {"on", "off", "status", "monitor", "metadata", "validate-all"}
    assert actions["on"] == {"name": "on", "on_target": "1", "automatic": "1"}
    assert {"action", "plug", "port", "exports", "delay"} <= {
        each.get("name") for each in root.iter("parameter")
    }
    assert flags("-o", "metadata").out == run_agent(host, action="METADATA").out

    assert (
        flags("--help").status == flags("-V").status == flags("-o", "validate-all", "-d", "a,b").status == 0
    )
    # 2 would say that the node is fenced.
    for words, cause in [
        ("-o status --nonsense", "--nonsense"),
        ("-o reboot -d a -n 1", "reboot"),
        ("-o validate-all", "no export is named"),
        ("-o validate-all -d a -n 0x", "is not a key"),
        ("-o status -d a", "no node is named"),
    ]:
        failed = flags(*shlex.split(words))
        assert failed.status == 1 and cause in failed.log, failed.describe()

    peer = OwnTarget(host)
    peer.add()
    node = Node(host, peer.start(), 1)
    common = ["--config", node.config, "--exports"]
    assert flags(*common, "data", "-o", "monitor").status == 0
    assert 'did you mean "data"' in flags(*common, "dta", "-o", "monitor").log
    assert "has no key" in flags(*common, "data", "-o", "off", "-n", "other").log
    succeed(flags(*common, "data", "-o", "on", "-n", "node1"), "Success: Powered ON")
    succeed(
        run_agent(host, action="status", nodename="NODE1", exports="data", config=node.config), "Status: ON"
    )
    assert "own key" in flags(*common, "data", "-o", "off", "-n", "node1").log
    # A node that has never registered is fenced as soon as there is a reservation.
    node.reservation("release")
    succeed(flags(*common, "data", "-n", "other"), "Success: Powered OFF")
    assert node.reservation("show")["reservation"]["type"] == "write-exclusive-registrants-only"
    assert node.stop() == 0
    assert flags(*common, "data", "-o", "status", "-n", "node1").status == 1
