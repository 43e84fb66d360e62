"""`iserd doctor`, on hosts that are fit and on hosts that are not."""

import re
import socket

import pytest
from harness import TARGET, MiB
from harness.cards import Card
from harness.daemon import ONE_WAY, Chap, Daemon, export, table
from harness.doctor import config, doctor, has
from harness.machine import free_port
from harness.proxy import IscsiProxy
from harness.served import Served
from harness.tgt import Tgt


def without(*capabilities, memlock=None):
    """A prefix for a command."""
    limit = ["prlimit", f"--memlock={memlock}"] if memlock else []
    return [*limit, "setpriv", "--bounding-set", ",".join(f"-{each}" for each in capabilities)]


def assert_problems(found, *patterns):
    assert len(found["problem"]) == len(patterns), found
    for pattern in patterns:
        assert has(found["problem"], pattern), (pattern, found)


def test_sound_portals_pass_and_the_daemons_session_is_left_alone(host, tgt):
    proxy = IscsiProxy(host, tgt.start())
    daemon = Daemon(host, export("data", tgt.url(via=proxy)))
    handle = daemon.connect("data")
    (session,) = proxy.links
    daemon.configure(export("data", tgt.url(via=proxy)), table("[[discover]]", portal=tgt.portal()))
    found = doctor(host, daemon.config)
    assert_problems(found)
    assert has(found["ok"], f"export data: .* 64 MiB, .*{tgt.disk.path.name}|export data: .* 256 MiB")
    assert has(found["ok"], "lists 1 target") and has(found["ok"], f"{TARGET} has 1 disk")
    assert has(found["ok"] + found["warning"], "the running daemon")
    assert handle.pread(512, 0) == bytes(512) and not daemon.lines("no path")
    isids = {bytes(login.header[8:14]) for login in proxy.sent(3)}
    assert len(isids) == 2 and proxy.links[0] is session


def test_each_broken_path_gets_its_cause_and_a_remedy(host):
    tgt = Tgt(host)
    tgt.add(size=MiB)
    tgt.add(lun=2, size=MiB)
    tgt.add(f"{TARGET}.locked", size=MiB, chap=ONE_WAY)
    tgt.start()
    closed = f"iscsi://{host.address}:{free_port()}"
    sections = [
        export("closed", f"{closed}/{TARGET}/1"),
        export("unknown", tgt.url(f"{TARGET}.typo")),
        export("absent", tgt.url(lun=9)),
        export("locked", tgt.url(f"{TARGET}.locked"), chap=Chap(secret="not-the-right-one")),
        export("mixed", tgt.url(), tgt.url(lun=2)),
        table("[[discover]]", portal=closed),
    ]
    assert_problems(
        doctor(host, config(host, *sections)),
        "closed: .*cannot connect.* => check the address",
        "unknown: .*not found.* => .*iserd discover",
        "absent: .*no disk as LUN 9",
        "locked: .*authentication failed.* => .*secret",
        "mixed: .*/2 leads to the disk .* instead of",
        "discovery at .*cannot connect",
    )


def test_a_targets_listeners_and_stores(host):
    served = Served(host)
    served.add()
    path = config(host, served)
    assert_problems(doctor(host, path))
    assert not list(host.scratch.iterdir())

    served.add(lun=2, path=host.scratch / "no" / "folder")
    served.keys["listen"].append("iscsi://192.0.2.1")
    with socket.create_server((served.address, served.port)):
        found = doctor(host, config(host, served))
    assert_problems(found, "in use.* => stop the target", "192.0.2.1.* => name an address", "no/folder")


def test_a_bad_config_is_a_problem_with_its_line(host):
    assert_problems(doctor(host, config(host, "[nbd]\nlisen = []\n")), r":\d+: .*lisen.* => .*listen")
    assert_problems(doctor(host, host.scratch / "missing"), "cannot read the config")


@pytest.mark.unsanitized
def test_devices_the_module_and_privileges(guest):
    served = Served(guest, "iser")
    served.add()
    path = config(guest, served)
    guest.rdma()
    assert_problems(doctor(guest, path), "no RDMA device.* => .*rdma link add")

    guest.rdma("rxe", "siw")
    guest.cleanup.callback(guest.rdma)
    guest.cleanup.callback(guest.run, "ip link set eth1 up; ip addr replace fd00:3::15/64 dev eth1 nodad")
    guest.run("ip link set eth1 down")
    found = doctor(guest, path)
    assert_problems(found)
    assert has(found["ok"], r"rxe0/1 \(RoCE on eth0\) is active") and not has(found["warning"], "rxe0")
    assert has(found["warning"], r"siw1/1 \(iWARP.*\) is not active, but down => .*ip link set")

    path = config(guest, export("data", f"iscsi://127.0.0.1:{free_port()}/{TARGET}/1", attach=True))
    found = doctor(guest, path, without("sys_admin", "sys_resource"))
    assert_problems(found, "lacks CAP_SYS_ADMIN", "cannot connect")
    assert has(found["warning"], "lacks CAP_SYS_RESOURCE") and has(found["ok"], "the nbd module is")


@pytest.mark.unsanitized
@pytest.mark.parametrize("scheme", ["iser", "srp"])
def test_the_memlock_limit_that_it_asks_for_is_enough(guest, scheme):
    guest.rdma("rxe")
    queues = 2 if scheme == "iser" else 1
    served = Served(guest, scheme, allow=["*"], srp_guid="0x0002c90300a1b2c4", queues=queues)
    served.add(size=MiB)
    url = served.url() if scheme == "iser" else f"{served.portal()}/0002c90300a1b2c4/1"

    def advice(section):
        found = doctor(guest, config(guest, section), without("ipc_lock", "sys_resource", memlock=MiB))
        return int(re.search(r"may lock only 1 MiB.*ulimit -l (\d+)", "\n".join(found["problem"]))[1]) << 10

    def start(section):
        section = table("[engine]", reactors=2) + section
        return Daemon(guest, section, prefix=without("ipc_lock", "sys_resource", memlock=advice(section)))

    start(str(served))
    daemon = start(export("data", url, queues=queues))
    daemon.wait_up("data")
    daemon.wait_log("path is up", count=queues)
    assert not daemon.lines("locked memory")


def test_a_path_on_the_built_in_iwarp_shows_its_key_mode(host):
    served = Served(host, "iser+tcp")
    served.add()
    served.add(lun=2)
    Daemon(host, str(served))
    exports = export("one", served.url()), export("all", served.url(lun=2), keys="arena")
    found = doctor(host, config(host, *exports))
    assert has(found["ok"], "export one: .* runs on built-in iWARP, keys per-command$")
    assert has(found["ok"], "export all: .* runs on built-in iWARP, keys arena$")


def test_paths_show_their_device_and_only_a_fall_back_is_a_warning(guest):
    guest.rdma("rxe", "siw")
    guest.cleanup.callback(guest.rdma)
    # As the tools of card vendors do it. Linux keeps the value when the folder is removed.
    settings = "/sys/kernel/config/rdma_cm"
    guest.run(f"""
        mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        mkdir {settings}/rxe0; echo 96 >{settings}/rxe0/ports/1/default_roce_tos; rmdir {settings}/rxe0
    """)
    served = Served(guest, "iser")
    served.add()
    served.add(lun=2)
    siw = served.portal().replace(guest.address, "10.0.3.15")
    served.keys["listen"].append(siw)
    Daemon(guest, str(served))
    exports = (
        export("a", served.url(), tos=106),
        export("default", served.url(lun=2)),
        export("b", f"{siw}/{TARGET}/1"),
        export("c", f"{siw}/{TARGET}/2", keys="arena"),
    )
    found = doctor(guest, config(guest, *exports))
    assert_problems(found)
    (warning,) = found["warning"]
    assert re.search("export b: .* on siw1, keys arena, since .*memory windows.* => set keys", warning)
    for pattern in (
        "export a: .* runs on rxe0, keys per-command$",
        "export c: .* runs on siw1, keys arena$",
        "rxe0/1 has an RDMA MTU of 1024, from eth0's MTU of 1500",
        "rxe0/1 connects with RoCE v2$",
        "through rxe0/1 without `tos` have default_roce_tos: ToS 96, which is DSCP 24",
        "through rxe0/1 have ToS 106, which is DSCP 26",
    ):
        assert has(found["ok"], pattern), (pattern, found)
    assert not has(found["ok"], "iwpmd|NUMA")
    assert not guest.run(["ls", settings]).out


def test_a_window_that_cannot_be_bound_is_a_fall_back_and_no_problem(guest):
    card = Card(guest, "mlx5", bind="fails")
    served = Served(guest, "iser")
    served.add()
    Daemon(guest, str(served))
    found = doctor(guest, config(guest, export("data", served.url())), card.prefix)
    assert_problems(found)
    assert has(found["warning"], "export data: .* keys arena, since .*failed to bind"), found
