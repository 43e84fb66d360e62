"""No message repeats a secret that was typed inside an address, wherever the address was put."""

import re
import subprocess

import pytest
from harness import TARGET, nbdkit, scaled
from harness.daemon import BINARY, Daemon, export, table, toml_value
from harness.machine import free_port

# A leak of any part of a secret shows one of these.
MARK = "zq"
SECRETS = ["zq1", "zq1/zq2", "zq1@zq2", "zq1?zq2=zq3", "zq1%zq2", "zq1 zq2 --zq3 zq4", "zq1://zq2:zq3"]
LUN = f"127.0.0.1:{free_port()}/{TARGET}/1"
FORMS = [f"user%{{}}@{LUN}", f"user:{{}}@{LUN}", f"{LUN}?target_user=user&target_password={{}}"]


def addresses(*schemes):
    every = [scheme + form.format(secret) for scheme in schemes for form in FORMS for secret in SECRETS]
    return every[:: scaled(4, 1)]


def refusal(*command):
    """What a command says as it fails."""
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    said = ended.stdout + ended.stderr
    assert ended.returncode in (1, 2) and said and MARK not in said.lower(), (command, said)
    return said


@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "help {}",
        "discover {}",
        "perf {}",
        "perf iscsi://127.0.0.1/a/1 {}",
        "perf iscsi://127.0.0.1/a/1 --depth {}",
        "perf iscsi://127.0.0.1/a/1 --pattern={}",
        "perf iscsi://127.0.0.1/a/1 --size {}",
        "discover iscsi://127.0.0.1 --json={}",
        "discover iscsi://127.0.0.1 --initiator-name {}",
        "discover iscsi://127.0.0.1 --user user --secret-file {}",
        "doctor {}",
        "check --config {}",
        "doctor --config {}",
    ],
)
def test_on_the_command_line(line):
    for address in addresses("iscsi://", "isci://", "iscsi:/", ""):
        refusal(BINARY, *(word.format(address) for word in line.split()))
        if " " in address:  # as the shell passes it without quotes
            refusal(BINARY, *line.format(address).split())


def test_the_errors_still_name_their_cause():
    assert "CHAP settings" in refusal(BINARY, "discover", f"iscsi://user%zq1@{LUN}")
    assert "CHAP settings" in refusal(BINARY, "perf", f"user%zq1@{LUN}")
    assert "'isci://host'" in refusal(BINARY, "discover", "isci://host")
    assert "'--jsno'" in refusal(BINARY, "discover", "iscsi://host", "--jsno")


def test_as_the_name_of_an_export_to_attach(host):
    daemon = Daemon(host, export("data", f"iscsi://{LUN}"))
    for address in addresses("iscsi://", ""):
        refusal(BINARY, "attach", address, "--config", daemon.config)
    assert MARK not in daemon.log


CONFIG = (
    table("", state_dir="state", control="control")
    + table("[initiator]", name=TARGET, srp_port_id="0x" + "1" * 32)
    + table("[nbd]", listen="unix:nbd")
    + table("[metrics]", listen="127.0.0.1:9000")
    + export("data", f"iscsi://{LUN}", identity="naa.1", hold="1s", replay_buffer="64MiB", durability="fua")
    + table("[export.chap]", user="user", secret="made-up-secret")
    + table("[[discover]]", portal="iscsi://127.0.0.1")
    + table("[[target]]", name=TARGET, listen="iscsi://127.0.0.1", allow="*")
    + table("[[target.lun]]", id=1, path="disk", size="1MiB", serial="a")
)


def test_in_any_value_of_a_config(host):
    config = host.shared / "iserd.toml"
    config.touch(0o600)
    config.write_text(CONFIG)
    host.run([BINARY, "check", "--config", config])
    for address in addresses("iscsi://", ""):
        value = toml_value(address)
        everywhere = re.sub(r"(?m)^(?!secret)(\w+) = .*", lambda key, new=value: f"{key[1]} = {new}", CONFIG)
        for text in (
            everywhere,
            f"{value} = 1",
            f"{value} = 1\n{value} = 2",
            f"paths = [{address}]",
            address,
        ):
            config.write_text(text)
            refusal(BINARY, "check", "--config", config)
        config.write_text(everywhere)
        refusal(BINARY, "doctor", "--config", config)


def test_a_name_that_holds_a_secret_never_reaches_the_log(host):
    daemon = Daemon(host, export("data", f"iscsi://{LUN}"))
    refused = daemon.reload(export(f"iscsi://user%zq1@{LUN}", f"iscsi://{LUN}"), check=False)
    assert refused.status != 0 and "credentials" in refused.log
    assert MARK not in refused.log + daemon.log + str(daemon.status())


def test_a_secret_may_itself_look_like_an_address(host):
    Daemon(host, export("data", f"iscsi://{LUN}", chap={"user": "me@example.com", "secret": "a://b%c@d?e=f"}))


@pytest.mark.parametrize("parameter", ["{}", "url={}", "hold={}", "target_password={}"])
def test_in_the_plugins_parameters(parameter):
    for address in addresses("iscsi://", ""):
        refusal(*nbdkit.command(parameter.format(address), options=["-U", "-", "--run", "true"]))
