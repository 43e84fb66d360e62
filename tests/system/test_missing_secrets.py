"""A start without some secret file: what needs it is down or closed, and the rest works."""

import pytest
from harness import INITIATOR, TARGET, MiB, wait_until
from harness.bench import OTHER
from harness.daemon import MUTUAL, ONE_WAY, Chap, Daemon, export, table
from harness.machine import free_port
from harness.raw import Raw
from harness.served import Served
from harness.srp import GUID, PORT_ID, initiator

UNAVAILABLE = 0x0301
SECOND = "iqn.2026-01.test.lab:second"
# What an initiator would prove if a missing secret were taken for an empty one.
BLANK = Chap(secret="")


class Secrets:
    """The files of `MUTUAL`. The one of `direction` cannot be used until `restore`."""

    def __init__(self, host, direction="secret", fault="missing"):
        self.chap = {"user": MUTUAL.user, "target_user": MUTUAL.target_user}
        for key in ("secret", "target_secret"):
            path = self.chap[f"{key}_file"] = host.scratch / host.unique(key)
            path.touch(0o600)
            path.write_text(getattr(MUTUAL, key))
        self.path = self.chap[f"{direction}_file"]
        self.away = self.path.rename(f"{self.path}.away")
        if fault == "empty":
            self.path.touch(0o600)
        elif fault == "unreadable":
            self.path.symlink_to(host.scratch)
        self.cause = f"`{direction}_file`: " + ("the secret is empty" if fault == "empty" else "cannot read")

    def restore(self):
        self.away.replace(self.path)


@pytest.mark.parametrize(
    ("direction", "fault"), [("secret", "missing"), ("secret", "empty"), ("target_secret", "unreadable")]
)
def test_a_target_stays_closed_until_a_reload_finds_its_secret(host, direction, fault):
    secrets = Secrets(host, direction, fault)
    closed = Served(host, chap=secrets.chap, allow=["*"], srp_guid=f"0x{GUID}", srp_without_chap=True)
    closed.keys["listen"].append(srp := f"srp+tcp://127.0.0.1:{free_port()}")
    neighbour = Served(host, name=SECOND, port=closed.port)
    for target in (closed, neighbour):
        target.add(1, MiB)
    daemon = Daemon(host, str(closed), str(neighbour))

    assert {Raw(host, closed).try_login(chap=None), Raw(host, neighbour).try_login(SECOND)} == {
        UNAVAILABLE,
        0,
    }
    srp_host = initiator(host, f"{srp}/{GUID}/1")
    daemon.wait_log(f"refused the login of {PORT_ID}.*secret")
    errors = {target["name"]: target["last_error"] for target in daemon.status()["targets"]}
    assert secrets.cause in errors[TARGET] and errors[SECOND] is None
    shown = daemon.command("status", check=False)
    assert shown.status == 3 and secrets.cause in shown.out
    for command in ("check", "reload"):
        refused = daemon.command(command, check=False)
        assert refused.status == 1 and secrets.cause in refused.log
    assert not srp_host.is_up("data")

    secrets.restore()
    daemon.command("reload")
    assert Raw(host, closed).try_login() == 0x0201 and Raw(host, closed).try_login(chap=ONE_WAY) == 0
    srp_host.wait_up("data")
    assert daemon.status()["healthy"]


def test_an_entry_without_its_secret_does_not_fall_back_on_anyone(host):
    target = Served(host, allow=[{"name": INITIATOR, "chap": Secrets(host).chap}, "*"])
    target.add(1, MiB)
    daemon = Daemon(host, str(target))
    assert Raw(host, target).try_login() == UNAVAILABLE and Raw(host, target, OTHER).try_login() == 0
    assert f"closed to {INITIATOR}" in daemon.status()["targets"][0]["last_error"]


@pytest.mark.parametrize("direction", ["secret", "target_secret"])
def test_discovery_without_its_secret_lists_the_target_to_nobody(host, direction):
    hidden = Served(host, discovery_chap=Secrets(host, direction).chap)
    listed = Served(host, name=SECOND, port=hidden.port)
    daemon = Daemon(host, str(hidden), str(listed))
    for chap in (ONE_WAY, BLANK):
        assert Raw(host, hidden).try_login(None, chap) == UNAVAILABLE
    assert list(Raw(host, hidden).login(None).send_targets()[0]) == [SECOND]
    assert Raw(host, hidden).try_login() == 0 and not daemon.status()["healthy"]


@pytest.mark.parametrize("key", ["export", "chap", "discovery_chap"])
def test_an_initiator_does_not_log_in_without_its_secret(host, key):
    # Both would let it in with no secret at all.
    target, other = Served(host, "iser+tcp"), Served(host, name=SECOND)
    for each in (target, other):
        each.add(1, MiB)
    server = Daemon(host, str(target), str(other))
    secrets = Secrets(host)
    chap = {name: secrets.chap[name] for name in ("user", "secret_file")}
    if key == "export":
        name, section = "data", export("data", target.url(), chap=chap)
    else:
        name, section = f"{TARGET}/1", table("[[discover]]", portal=target.portal(), **{key: chap})
    daemon = Daemon(host, section, export("other", other.url()))

    assert daemon.connect("other").pread(512, 0) == bytes(512)
    wait_until(lambda: secrets.cause in daemon.command("status", check=False).out, "the cause")
    assert not daemon.status()["healthy"] and not server.lines(f"logged in to {TARGET}")
    secrets.restore()
    daemon.command("reload")
    daemon.wait_up(name)
