"""`from` and numbered `luns` in an entry of `allow`, and `iserd session drop`."""

import json
import types

import pytest
from harness import INITIATOR, TARGET, MiB, fio, pattern, scsi, wait_until
from harness.bench import OTHER
from harness.daemon import Daemon, export
from harness.kernel import OpenIscsi, srp_login, srp_port_id
from harness.raw import ASYNC, BLOCK, GOOD, LUN_RESET, TEST_UNIT_READY, Raw, RawIser
from harness.served import Served
from harness.srp import GUID, PORT_ID, Channel, Rejected, srp_target, srp_url

HERE, ELSEWHERE = "127.0.1.7", "127.0.2.7"
FORBIDDEN, SRP_REFUSED = 0x0202, 0x00010006
NO_SUCH_LUN_TO_MANAGE = 2


def sessions(daemon):
    return [each for target in daemon.status()["targets"] for each in target["initiators"]]


@pytest.mark.parametrize(("scheme", "kind"), [("iscsi", Raw), ("iser+tcp", RawIser)])
def test_a_name_is_admitted_only_from_its_addresses(host, scheme, kind):
    own = {"name": INITIATOR, "from": ["127.0.1.0/24", "2001:db8::/32"]}
    served = Served(host, scheme, allow=[own, "*"], crc=False)
    served.add(1, MiB)
    daemon = Daemon(host, str(served))

    session = kind(host, served, source=HERE).login(luns=())
    # With the same ISID, which must not end the first session, and although "*" admits other names.
    assert kind(host, served, source=ELSEWHERE).try_login() == FORBIDDEN
    assert daemon.wait_log(rf"refused the login of {INITIATOR} at {ELSEWHERE}:.* not in the `from`")
    other = kind(host, served, name=OTHER, source=ELSEWHERE).login(luns=())
    session.ping()

    def listed(source):
        return list(kind(host, served, source=source).login(None).send_targets()[0])

    assert (listed(HERE), listed(ELSEWHERE)) == ([TARGET], [])

    own["from"] = "::ffff:" + ELSEWHERE
    daemon.reload(str(served))
    session.wait_closed()
    other.ping()
    assert kind(host, served, source=ELSEWHERE).try_login() == 0


def test_from_applies_to_ipv6(host):
    entry = {"name": "*", "from": ["0.0.0.0/0"]}
    served = Served(host, address=host.address6, allow=[entry])
    served.add(1, MiB)
    daemon = Daemon(host, str(served))
    assert Raw(host, served).try_login() == FORBIDDEN
    entry["from"].append("[::1]")
    daemon.reload(str(served))
    Raw(host, served).login()


def test_from_applies_to_srp(host):
    own = {"name": PORT_ID, "from": [HERE]}
    served = srp_target(host, "srp+tcp", allow=[own, "*"], crc=False)
    served.add(1, MiB)
    daemon = Daemon(host, str(served))
    port = int(PORT_ID, 16)
    channel = Channel(host, served, port, first=True, source=HERE)
    with pytest.raises(Rejected, match=str(SRP_REFUSED)):
        Channel(host, served, port, first=True, source=ELSEWHERE)
    assert channel.read(0, BLOCK) == bytes(BLOCK)
    own["from"] = [ELSEWHERE]
    daemon.reload(str(served))
    assert sessions(daemon) == []


def test_a_copy_is_no_way_round_from(host):
    """A host that only claims a name must not reach what the name's owner has on another target."""
    public = Served(host)
    entry = {"name": INITIATOR, "from": [HERE]}
    private = Served(host, name=f"{TARGET}-private", port=public.port, allow=[entry])
    public.add(1, MiB)
    private.add(1, MiB)
    daemon = Daemon(host, str(public), str(private))
    source = scsi.naa(Raw(host, private, source=HERE).login(private.name))
    impostor = Raw(host, public, source=ELSEWHERE).login()
    assert scsi.copy(impostor, source, scsi.naa(impostor), 1).sense == scsi.COPY_UNREACHABLE

    public.keys["allow"] = [entry]
    daemon.reload(str(public), str(private))
    owner = Raw(host, public, source=HERE).login()
    assert scsi.copy(owner, source, scsi.naa(owner), 1).status == GOOD


@pytest.fixture
def tenants(host):
    """Two initiators, which see LUN 12 and LUN 13 as their LUN 0. Each store starts with its own bytes."""
    mine, theirs = {"name": INITIATOR, "luns": {0: 12, 1: 300}}, {"name": OTHER, "luns": {0: 13}}
    served = Served(host, allow=[mine, theirs])
    disks = {lun: served.add(lun, MiB) for lun in (0, 12, 13, 300)}
    for lun, disk in disks.items():
        disk.path.write_bytes(pattern(BLOCK, lun))
    daemon = Daemon(host, str(served))
    return types.SimpleNamespace(served=served, daemon=daemon, disks=disks, mine=mine)


def test_each_initiator_has_its_own_numbers(host, tenants):
    mine = Raw(host, tenants.served).login(luns=(0, 1))
    theirs = Raw(host, tenants.served, name=OTHER).login(luns=(0,))
    assert (mine.luns(), theirs.luns()) == ([0, 1], [0])
    assert (mine.read(0, BLOCK, 0), theirs.read(0, BLOCK, 0)) == (pattern(BLOCK, 12), pattern(BLOCK, 13))
    assert mine.run(TEST_UNIT_READY, lun=12).sense == scsi.NO_SUCH_LUN
    assert mine.manage(LUN_RESET, lun=12) == NO_SUCH_LUN_TO_MANAGE
    assert mine.manage(LUN_RESET, lun=0) == 0
    assert theirs.run(TEST_UNIT_READY, lun=0).status == GOOD
    assert mine.run(TEST_UNIT_READY, lun=0).sense == (6, 0x2903)

    assert scsi.copy(mine, scsi.naa(mine, 0), scsi.naa(mine, 1), 1).status == GOOD
    assert tenants.disks[300].read(0, BLOCK) == pattern(BLOCK, 12)
    assert scsi.copy(mine, scsi.naa(theirs, 0), scsi.naa(mine, 1), 1).sense == scsi.COPY_UNREACHABLE

    copy = host.scratch / "copy"
    options = f"driver=iscsi,transport=tcp,portal={tenants.served.authority},target={TARGET},lun=0"
    host.run(["qemu-img", "convert", "--image-opts", f"{options},initiator-name={OTHER}", copy])
    assert copy.read_bytes()[:BLOCK] == pattern(BLOCK, 13)


def test_a_number_in_use_gets_another_disk_only_in_two_steps(host, tenants):
    served, daemon = tenants.served, tenants.daemon
    session = Raw(host, served).login(luns=(0, 1))
    for luns in ({0: 13}, {0: 300, 1: 12}, [0]):
        tenants.mine["luns"] = luns
        refusal = daemon.reload(str(served), check=False)
        assert refusal.status == 1 and "its number 0 would change from LUN 12" in refusal.log
    del tenants.mine["luns"]
    assert daemon.reload(str(served), check=False).status == 1
    assert session.read(0, BLOCK, 0) == pattern(BLOCK, 12)

    tenants.mine["luns"] = {1: 300}
    daemon.reload(str(served))
    assert session.receive().opcode == ASYNC
    assert session.run(TEST_UNIT_READY, lun=0).sense == scsi.NO_SUCH_LUN
    tenants.mine["luns"] = {0: 13, 1: 300}
    daemon.reload(str(served))
    assert session.receive().opcode == ASYNC
    assert session.write(0, bytes(BLOCK), lun=0).sense == (6, 0x2900)
    assert scsi.is_ready(session, 0) and session.read(0, BLOCK, 0) == pattern(BLOCK, 13)

    # The same store under another `id` is the same disk.
    served.luns[301] = served.luns.pop(300)
    tenants.mine["luns"] = {0: 13, 1: 301}
    daemon.reload(str(served))
    assert Raw(host, served).login().read(0, BLOCK) == pattern(BLOCK, 300)


def test_session_drop_ends_only_the_sessions_that_it_names(host):
    served = Served(host, "iscsi", "iser+tcp", allow=["*"], crc=False)
    second = Served(host, name=f"{TARGET}-2", port=served.port)
    served.add(1, MiB)
    second.add(1, MiB)
    daemon = Daemon(host, str(served), str(second))
    first, by_address = (Raw(host, served, isid=isid, source=HERE).login() for isid in (1, 2))
    by_portal = RawIser(host, served, isid=3).login(luns=())
    by_target = Raw(host, second).login(second.name)
    last = Raw(host, served, isid=4).login()
    other = Raw(host, served, name=OTHER).login()

    def drop(*flags):
        answer = daemon.command("session", "drop", INITIATOR.upper(), "--json", *flags)
        return json.loads(answer.out)["dropped"]

    shown = sessions(daemon)[0]
    assert drop("--from", shown["address"]) == [
        {"target": TARGET, "initiator": INITIATOR, "address": shown["address"], "portal": shown["portal"]}
    ]
    first.wait_closed()
    for session, flags in (
        (by_address, ("--from", HERE)),
        (by_portal, ("--portal", served.portal("iser+tcp"))),
        (by_target, ("--target", second.name)),
    ):
        session.ping()
        assert len(drop(*flags)) == 1
        session.wait_closed()

    for arguments, words in (
        ((INITIATOR, "--from", ELSEWHERE), "has 1 session, but none like that"),
        (("iqn.2026-01.test.lab:nobody",), "has no session"),
        (("*",), "is not one initiator"),
        ((INITIATOR, "--from", "host1"), "is not an IP address"),
        ((INITIATOR, "--portal", "iscis://a"), "did you mean"),
    ):
        refusal = daemon.command("session", "drop", *arguments, check=False)
        assert refusal.status == 1 and words in refusal.log
    assert f"dropped {INITIATOR} from 127.0.0.1:" in daemon.command("session", "drop", INITIATOR).out
    last.wait_closed()
    other.ping()


def test_an_srp_host_under_load_logs_in_again_after_a_drop(host):
    served = srp_target(host, "srp+tcp", allow=[{"name": PORT_ID, "luns": {0: 5}}])
    served.add(5)
    target = Daemon(host, str(served))
    daemon = Daemon(host, export("data", srp_url(served, lun=0)), initiator={"srp_port_id": PORT_ID})
    with fio.Load(host, daemon.wait_up("data")) as load:
        target.command("session", "drop", PORT_ID)
        target.wait_log("logged in", 2)
        load.wait_progress()


@pytest.mark.soak
@pytest.mark.parametrize("fabric", ["rxe", "siw"])
def test_linux_meets_from_and_its_own_numbers_on_rdma(guest, fabric):
    guest.rdma(fabric)
    entries = [
        {"name": name, "from": [guest.address], "luns": {0: 12}} for name in (INITIATOR, srp_port_id(guest))
    ]
    iser, srp = Served(guest, "iser", allow=entries), srp_target(guest, "srp", name=f"{TARGET}-srp")
    srp.keys["allow"] = entries
    disks = [served.add(12, 8 * MiB) for served in (iser, srp)]
    daemon = Daemon(guest, str(iser), str(srp))
    initiator = OpenIscsi(guest, "iser")
    devices = [initiator.login(iser.authority, TARGET, lun=0), srp_login(guest, srp.authority, GUID, lun=0)]
    for device, disk in zip(devices, disks, strict=True):
        fio.verify(guest, device, "--bs=64k", size=4 * MiB, backing=disk)

    for entry in entries:
        entry["from"] = [guest.host_address]
    daemon.reload(str(iser), str(srp))
    assert sessions(daemon) == []
    with pytest.raises(AssertionError, match="No portals found"):
        initiator.discover(iser.authority)
    wait_until(lambda: daemon.lines("refused the login .* not in the `from`"), "a refused login")
