"""The control socket, `iserd status` and `iserd top`, the logs, and what systemd is told."""

import json
import os
import re
import signal
import socket

import pytest
from harness import INITIATOR, ROOT, TARGET, MiB, fio, wait_until
from harness.daemon import BINARY, Daemon, export, table
from harness.machine import free_port
from harness.pairings import serve
from harness.proxy import Proxy
from harness.served import Served

SOMETHING_IS_DOWN = 3


def both_roles(host, **keys):
    target = Served(host, "iser+tcp", "iscsi")
    disk = target.add()
    daemon = Daemon(host, str(target), export("data", target.url(), target.url("iscsi")), **keys)
    daemon.wait_log("path is up", 2)
    wait_until(lambda: daemon.status()["healthy"], "both paths")
    return daemon, target, disk


def test_status_describes_both_roles(host):
    daemon, target, disk = both_roles(host)
    daemon.connect("data").pread(512, 0)
    status = daemon.status()
    assert status["exports"][0].pop("identity").startswith("naa.")
    built_in = {"device": "built-in iWARP", "keys": "per-command", "fallback": None}
    well = {"healthy": True, "problems": []}
    unset = {"last_error": None, "source": None, **well}
    unlimited = {"iops_limit": None, "bandwidth_limit": None}
    assert status["exports"] == [
        {
            "name": "data",
            "state": "up",
            "size": 64 * MiB,
            "block_size": 512,
            "read_only": False,
            "clients": 1,
            "device": None,
            "socket": None,
            "registration": None,
            **unlimited,
            **well,
            "paths": [
                {"url": target.url(), "state": "active", "rdma": built_in, **unset},
                {"url": target.url("iscsi"), "state": "standby", "rdma": None, **unset},
            ],
        }
    ]
    (served,) = status["targets"]
    assert served["luns"][0].pop("wwid")
    assert served["luns"] == [
        {
            "lun": 1,
            "state": "up",
            "path": str(disk.path),
            "rbd": None,
            "gateway": None,
            "size": 64 * MiB,
            "block_size": 512,
            "last_error": None,
            **unlimited,
            **well,
        }
    ]
    assert {(each["name"], each["portal"]) for each in served["initiators"]} == {
        (INITIATOR, target.portal()),
        (INITIATOR, target.portal("iscsi")),
    }
    shown = daemon.command("status").out
    assert re.search(r"^data +up +64 MiB +rw +1 +-$", shown, re.MULTILINE)
    assert shown.count("on built-in iWARP, keys per-command") == 1
    assert TARGET in shown and INITIATOR in shown and shown.endswith("everything is up\n")


def test_status_fails_while_a_path_is_down_and_gives_the_cause(host, tgt):
    proxy = Proxy(host, tgt)
    daemon = serve(tgt, via=proxy)
    proxy.down()
    daemon.wait_log("refused")
    shown = daemon.command("status", check=False)
    assert shown.status == SOMETHING_IS_DOWN and "holding" in shown.out and "refused" in shown.out
    proxy.up()
    wait_until(lambda: daemon.command("status", check=False).status == 0, "the path to return")


def test_without_a_daemon_commands_name_the_socket(host):
    daemon = Daemon(host)
    assert daemon.control.stat().st_mode & 0o777 == 0o600
    assert daemon.stop() == 0 and not daemon.control.exists()
    for command in (["status"], ["top"], ["reload"], ["attach", "data"]):
        refused = daemon.command(*command, check=False)
        assert refused.status == 1 and f"no daemon listens at {daemon.control}" in refused.log


def connect(host, daemon):
    client = host.cleanup.enter_context(socket.socket(socket.AF_UNIX))
    client.settimeout(30)
    client.connect(str(daemon.control))
    return client


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (b"\xff\x00\n", "no request that iserd knows"),
        (b'{"version":1,"request":"dance"}\n', "no request that iserd knows"),
        (b'{"version":99,"request":"status"}\n', "restart it"),
        (b"x" * 256 * 1024, "at most 262144 bytes"),
    ],
    ids=["binary", "unknown", "newer", "endless"],
)
def test_a_bad_request_is_refused_in_words(host, request_, words):
    daemon = Daemon(host)
    client = connect(host, daemon)
    client.sendall(request_)
    assert words in json.loads(client.makefile().read())["Err"]
    assert daemon.status()["healthy"]


def test_idle_clients_keep_no_command_out(host):
    daemon = Daemon(host)
    for _ in range(200):
        connect(host, daemon)
    assert daemon.status()["healthy"]


def test_attach_names_the_near_miss(tgt):
    daemon = serve(tgt)
    assert 'did you mean "data"' in daemon.command("attach", "date", check=False).log.replace("`", '"')
    assert "data is not attached" in daemon.command("detach", "data", check=False).log


def test_top_in_a_terminal_of_80_columns(host):
    daemon, _, _ = both_roles(host)
    tmux = ["tmux", "-f", "/dev/null", "-S", host.scratch / "tmux"]
    top = f"{BINARY} top --interval 200ms --config {daemon.config}; echo ended with $?; sleep 60"
    host.run([*tmux, "new-session", "-d", "-x", 80, "-y", 24, top])
    host.cleanup.callback(host.run, [*tmux, "kill-server"])

    def wait_screen(pattern):
        def shown():
            screen = host.run([*tmux, "capture-pane", "-p"]).out
            return screen if re.search(pattern, screen, re.MULTILINE) else None

        return wait_until(shown, f"{pattern} on the screen")

    with fio.Load(host, daemon.uri("data")):
        screen = wait_screen(r"^data +[1-9][\d.]*k? +[1-9]")
    print(screen)
    headings = [line for line in screen.splitlines() if "QUEUE" in line]
    assert [(line.split()[0], len(line)) for line in headings] == [
        ("EXPORT", 80),
        ("PATH", 80),
        ("SERVED", 80),
        ("INITIATOR", 80),
    ]
    host.run([*tmux, "send-keys", "s"])
    wait_screen("by IOPS")
    assert daemon.stop() == 0
    wait_screen("no daemon listens")
    host.run([*tmux, "send-keys", "q"])
    wait_screen("ended with 0")


def test_top_into_a_pipe_prints_once_with_whole_names(host):
    daemon, target, _ = both_roles(host)
    shown = daemon.command("top", "--interval", "100ms").out
    assert f"{target.portal()}/{TARGET} " in shown and "\x1b" not in shown


def test_json_logs_and_a_new_level(host):
    daemon = Daemon(host, table("[log]", format="json"))
    daemon.reload(table("[log]", format="json", level="error"))
    daemon.command("reload")
    assert daemon.stop() == 0
    messages = [json.loads(line)["message"] for line in daemon.log.splitlines()]
    assert messages[-1] == "reloading" and messages.count("reloading") == 1


def test_the_journal_gets_priorities_and_no_times(host):
    named = 'JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@"'
    daemon = Daemon(host, prefix=["sh", "-c", named, "sh"])
    assert daemon.lines(r"^<6>iserd \S+ is ready$")


def test_systemd_hears_of_the_start_a_failed_reload_and_the_stop(host):
    manager = host.cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.settimeout(30)
    manager.bind(os.fspath(host.scratch / "notify"))
    daemon = Daemon(host, prefix=["env", f"NOTIFY_SOCKET={host.scratch / 'notify'}"])
    assert manager.recv(4096) == b"READY=1\n"
    daemon.configure("[nonsense]\n")
    daemon.process.signal(signal.SIGHUP)
    assert manager.recv(4096).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
    assert re.match(rb"READY=1\nSTATUS=The last reload failed: .*nonsense", manager.recv(4096))
    assert daemon.stop() == 0
    assert manager.recv(4096) == b"STOPPING=1\n"


def test_the_manuals_exchanges_are_answered_as_it_says(host):
    daemon = Daemon(host)
    portal = f"iscsi://{host.address}:{free_port()}"
    daemon.command("target", "add", "iqn.2026-01.com.example:store", "--listen", portal)
    exchanges = re.findall(r"^> (.*\n)< (.*)", (ROOT / "docs/control.md").read_text(), re.MULTILINE)
    assert len(exchanges) == 2
    for request, answer in exchanges:
        client = connect(host, daemon)
        client.sendall(request.encode())
        assert json.load(client.makefile()) == json.loads(answer)
