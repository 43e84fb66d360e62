"""Whatever uses up descriptors, places for logins, threads or the log leaves enough for everything else."""

import os
import re
import signal
import socket

import pytest
from harness import INITIATOR, TARGET, KiB, MiB, raw, scaled, srp, wait_until
from harness.daemon import Daemon, export, table
from harness.machine import free_port
from harness.raw import GOOD, Raw, RawIser
from harness.rawnbd import RawClient
from harness.served import Served

import nbd

LIMIT = 256
LIMITED = ["prlimit", f"--nofile={LIMIT}"]
OUT_OF_RESOURCES = 0x302


def in_memory(host, luns, *schemes, **keys):
    target = Served(host, *schemes, **keys)
    target.luns = {lun: {"size": MiB} for lun in range(1, luns + 1)}
    return target


def connect(host, address, port):
    return host.cleanup.enter_context(socket.create_connection((address, port), timeout=60))


def assert_names_the_limit(daemon):
    daemon.wait_log("RLIMIT_NOFILE.*LimitNOFILE=")
    status = daemon.command("status", check=False)
    assert status.status == 3 and "RLIMIT_NOFILE" in status.out
    daemon.command("reload")
    assert not daemon.lines("Too many open files|cannot accept")


def test_luns_sessions_and_idlers_that_do_not_fit_leave_room_for_the_rest(host):
    target, metrics = in_memory(host, LIMIT), free_port()
    target.add(1, MiB)
    sections = [table("[metrics]", listen=f"127.0.0.1:{metrics}"), str(target)]
    daemon = Daemon(host, *sections, prefix=["prlimit", f"--nofile=64:{LIMIT}"])
    served = sorted(int(re.search(r"LUN (\d+)", line)[1]) for line in daemon.lines(" serves "))
    assert served == list(range(1, len(served) + 1)) and LIMIT / 4 < len(served) < LIMIT / 2

    isid = next(isid for isid in range(LIMIT) if Raw(host, target, isid=isid).try_login() == OUT_OF_RESOURCES)
    assert isid >= 8
    for _ in range(40):
        connect(host, target.address, target.port)
        connect(host, "127.0.0.1", metrics)
        host.cleanup.enter_context(socket.socket(socket.AF_UNIX)).connect(str(daemon.control))
    # A login that replaces a session still works, since fences depend on it.
    assert Raw(host, target, isid=0).login().write(0, bytes(512)).status == GOOD
    assert_names_the_limit(daemon)

    # The waiting LUNs get the descriptors that others give up.
    target.luns = {LIMIT: target.luns[LIMIT]}
    target.add(1, MiB)
    daemon.reload(sections[0], str(target))
    daemon.wait_log(f"LUN {LIMIT} serves")
    assert not daemon.lines("Too many open files")


def test_paths_and_clients_that_do_not_fit_keep_no_session_from_returning(host):
    port, names = free_port(), [f"disk{number:03}" for number in range(LIMIT - 64)]
    targets = [in_memory(host, 1, name=f"{TARGET}-{name}", port=port) for name in names]
    targets[0].add(1, MiB)  # in a file, so that it is the same disk after a restart
    server = Daemon(host, *map(str, targets))
    daemon = Daemon(host, *(export(n, t.url()) for n, t in zip(names, targets, strict=True)), prefix=LIMITED)
    first = daemon.connect(names[0])
    with pytest.raises(nbd.Error):
        for _ in range(LIMIT):
            daemon.connect(names[0])
    daemon.wait_log("refused an NBD client.*RLIMIT_NOFILE")
    daemon.wait_log("path is down.*RLIMIT_NOFILE")
    for _ in range(40):
        RawClient(daemon)
    server.stop()
    server.start()
    first.pwrite(b"x" * 512, 0)
    assert_names_the_limit(daemon)


def say_nothing(host, target):
    return Raw(host, target).socket


def stall_after(sent):
    def idler(host, target):
        connection = say_nothing(host, target)
        connection.sendall(sent)
        return connection

    return idler


def stall_in_login(host, target):
    peer = Raw(host, target)
    peer.send(peer.login_request(raw.CONTINUE, InitiatorName=INITIATOR))
    return peer.socket


def idle_in_discovery(host, target):
    return Raw(host, target).login(None, luns=()).socket


def log_in(initiator):
    return lambda host, target: initiator(host, target).login()


@pytest.mark.parametrize(
    ("scheme", "idlers", "login"),
    [
        ("iscsi", [say_nothing, stall_after(b"\x43"), stall_in_login, idle_in_discovery], log_in(Raw)),
        ("iser+tcp", [stall_after(b"MPA ID"), lambda *both: RawIser(*both).socket], log_in(RawIser)),
        ("srp+tcp", [say_nothing, stall_after(b"MPA ID")], lambda *both: srp.Channel(*both, 1, first=True)),
    ],
    ids=["iscsi", "iser", "srp"],
)
def test_idlers_of_each_kind_make_room_for_a_login(host, scheme, idlers, login):
    target = srp.srp_target(host, scheme, allow=["*"], crc=False)
    target.luns[1] = {"size": MiB}
    # That leaves 24 places.
    daemon = Daemon(host, str(target), prefix=LIMITED)
    oldest = [idler(host, target) for _ in range(24) for idler in idlers][: len(idlers)]
    login(host, target)
    for connection in oldest:
        while connection.recv(KiB):
            pass
    daemon.wait_log("a newer connection needed its place")
    assert not daemon.lines("not finished in time")


def test_a_burst_of_logins_does_not_evict_itself(host):
    target = in_memory(host, 1)
    daemon = Daemon(host, str(target), prefix=["prlimit", "--nofile=512"])
    # So that the whole burst arrives at once, however slow this test is.
    daemon.process.signal(signal.SIGSTOP)
    host.cleanup.callback(daemon.process.signal, signal.SIGCONT)
    burst = [Raw(host, target, isid=isid) for isid in range(200)]
    for peer in burst:
        peer.send(peer.login_request(raw.TO_FULL_FEATURE, **peer.names()))
    daemon.process.signal(signal.SIGCONT)
    assert [raw.login_status(peer.receive()) for peer in burst] == [0] * len(burst)


def test_a_flood_of_refusals_is_counted_and_hides_no_other_line(host):
    target, attempts = in_memory(host, 120), 400
    daemon = Daemon(host, str(target))
    for _ in range(attempts):
        peer = Raw(host, target, name=f"{INITIATOR}-stranger")
        assert peer.try_login() == 0x202
        peer.socket.close()
    Raw(host, target).login()
    daemon.wait_log("logged in to")

    def counts():
        lines = daemon.lines("refused the login")
        return [int(found[1]) if (found := re.search(r"(\d+) similar lines", line)) else 1 for line in lines]

    wait_until(lambda: sum(counts()) == attempts, "the count of the lines that were left out")
    assert len(counts()) < attempts * 3 / 4
    daemon.wait_log(" serves ", len(target.luns))
    assert len(daemon.lines(" serves ")) == len(target.luns)


def threads(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/task"))


def test_idle_luns_have_no_threads(host):
    target = in_memory(host, 0)
    for lun in range(1, scaled(120, 255)):
        target.add(lun, MiB, direct=lun % 3 == 0)
        if lun % 3 == 1:
            del target.luns[lun]["path"]
    daemon = Daemon(host, table("[engine]", reactors=1), str(target))
    daemon.wait_log(" serves ", len(target.luns))  # a start waits only briefly for its stores
    peer = Raw(host, target).login(luns=target.luns)
    for lun in target.luns:
        assert peer.write(0, bytes(4096), lun=lun).status == GOOD
        assert peer.run(b"\x35" + bytes(9), lun=lun).status == GOOD
    assert threads(daemon) < len(target.luns) / 2
    wait_until(lambda: threads(daemon) <= 12, "the threads to end")


@pytest.mark.soak  # not every machine can mount FUSE
def test_reads_from_a_hung_file_system_hold_up_nothing_else(host):
    folder, server_socket = host.scratch / "fuse", host.scratch / "fuse.sock"
    folder.mkdir()
    server = host.spawn(["nbdkit", "--foreground", "--unix", server_socket, "pattern", "64M"])
    wait_until(server_socket.exists, "nbdkit's socket")
    host.spawn(["nbdfuse", folder / "file", "--unix", server_socket])
    wait_until((folder / "file").exists, "the mount")
    host.cleanup.callback(host.run, ["umount", "--lazy", folder])
    target = in_memory(host, 1)
    target.luns[2] = {"path": folder / "file", "read_only": True, "direct": True}
    daemon = Daemon(host, str(target))
    reader = Raw(host, target).login(luns=(2,))
    server.signal(signal.SIGSTOP)
    host.cleanup.callback(server.signal, signal.SIGCONT)
    reader.send(*(reader.read_command(128 * index, 64 * KiB, lun=2) for index in range(40)))
    reader.ping()
    assert Raw(host, target, isid=2).login().read(0, 512) == bytes(512)
    assert daemon.status()["targets"]
    daemon.command("reload")
