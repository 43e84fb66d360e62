"""Where a path's reactor and memory go, in a guest with two NUMA nodes of one CPU each."""

import re

import pytest
from harness import MiB
from harness.daemon import Daemon, export, table
from harness.lab import Guest, Unavailable
from harness.lio import Lio

# rxe has no node, so its folder in sysfs is covered with one that has, as a PCI card's.
PUT_CARD_ON_NODE_1 = """
    real=/run/rxe0 folder=$(readlink -f /sys/class/infiniband/rxe0)
    mkdir $real
    mount --bind "$folder" $real
    mount -t tmpfs tmpfs "$folder"
    ln -s $real/* "$folder"
    mkdir "$folder/device"
    echo 1 >"$folder/device/numa_node"
    echo madvise >/sys/kernel/mm/transparent_hugepage/enabled
"""


@pytest.fixture
def numa_guest(lab, tmp_path, cleanup, monkeypatch):
    options = []
    for node in (0, 1):
        options += ["-object", f"memory-backend-ram,id=ram{node},size=2G"]
        options += ["-numa", f"node,nodeid={node},cpus={node},memdev=ram{node}"]
    lab.halt()
    cleanup.callback(lab.halt)
    monkeypatch.setattr(lab, "qemu_options", options)
    monkeypatch.setenv("ISERD_LAB_CPUS", "2")
    try:
        return Guest(lab, tmp_path, cleanup)
    except Unavailable as reason:
        pytest.skip(f"the lab cannot run: {reason}")


def placement(daemon):
    """Each reactor's CPUs, and the arena's pages: on each node, and the bytes of them in huge pages."""
    found = daemon.machine.run(f"cd /proc/{daemon.process.pid}; cat numa_maps smaps").out
    arena = max(re.findall(r"^(\w+) .* anon=(\d+)(.*)", found, re.M), key=lambda each: int(each[1]))
    nodes = {int(node): int(pages) * 4096 for node, pages in re.findall(r"N(\d)=(\d+)", arena[2])}
    huge = re.search(rf"^{arena[0]}-.*?AnonHugePages: +(\d+)", found, re.M | re.S)
    return sorted(each["Cpus_allowed_list"] for each in daemon.reactors()), nodes, int(huge[1]) * 1024


@pytest.mark.lab
def test_a_path_follows_its_card_unless_the_config_pins_it(numa_guest):
    guest = numa_guest
    guest.rdma("rxe")
    lio = Lio(guest, "iser")
    lio.add(size=16 * MiB)
    lio.start()
    guest.run(PUT_CARD_ON_NODE_1)

    for engine, reactors in ({"reactors": 2}, ["0-1", "1"]), ({"cpus": [0]}, ["0"]):
        daemon = Daemon(guest, export("data", lio.url()), table("[engine]", **engine))
        daemon.wait_up("data")
        cpus, nodes, huge = placement(daemon)
        assert cpus == reactors
        assert list(nodes) == [1] and huge == nodes[1] > 32 * MiB
        assert daemon.stop() == 0
