"""docs/migrating.md, step by step and with its own configs. Only addresses and files are replaced."""

import re
import shlex
import tomllib

from harness import ROOT, MiB, kernel
from harness.daemon import Chap, Daemon
from harness.proxy import Proxy
from harness.tgt import Tgt

GUIDE = (ROOT / "docs/migrating.md").read_text()
(FOR_INITIATOR,) = re.findall(r"```toml\n(.*?)```", GUIDE, re.DOTALL)
HOST, STORE = "iqn.2026-01.com.example:host1", "iqn.2026-01.com.example:store"
CHAP = Chap(user="host1")


def adapt(text, replacements):
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


def idle_daemon(machine):
    """As the package starts it: with no [initiator] and nothing to serve."""
    daemon = Daemon(machine, initiator={"name": None})
    daemon.initiator = None
    return daemon


def test_from_open_iscsi(host, guest):
    tgt = Tgt(host, address=guest.host_address)
    tgt.add(STORE, size=16 * MiB, chap=CHAP)
    tgt.start().admit_only(HOST)
    second = Proxy(host, tgt, guest.host_address)
    device = kernel.OpenIscsi(guest, "tcp", HOST).login(f"{tgt.address}:{tgt.port}", STORE, chap=CHAP)
    folder = kernel.mount_new_ext4(guest, device)
    daemon = idle_daemon(guest)
    *_, secret_file = flags = CHAP.flags(guest)
    addresses = {"iser://192.0.2.1": tgt.portal(), "iser://198.51.100.1": tgt.portal(second)}
    config = adapt(FOR_INITIATOR, {**addresses, "/etc/iserd/host1.secret": secret_file})

    daemon.configure(config.split("[[export]]")[0])
    command = adapt(re.search(r"`iserd (discover .*?)`", GUIDE)[1], {"iser://HOST": tgt.portal()})
    (printed,) = tomllib.loads(daemon.command(*shlex.split(command), *flags).out)["export"]
    assert printed["paths"][0] in config and printed["chap"]["user"] == "host1"
    daemon.configure(config)

    logout = adapt(re.search(r"`(iscsiadm .*--logout)`", GUIDE)[1], {"IQN": STORE})
    guest.run(f"echo kept >{folder}/file; umount {folder}; {logout}; modprobe nbd nbds_max=4")

    link = "/dev/iserd/data"
    guest.cleanup.callback(
        guest.run, f"! test -L {link} || {{ nbd-client -d $(readlink {link}); rm {link}; }}"
    )
    daemon.command("reload")
    daemon.command("attach", "data")  # it waits longer than a reload does, which emulation may need
    assert guest.run(f"mount {link} {folder}; cat {folder}/file; umount {folder}").out == "kept\n"
    daemon.command("detach", "data")
