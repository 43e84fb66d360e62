"""iSCSI names keep their spelling, and no spelling opens another disk than the one that it names."""

import json
import re
import shutil
import tomllib

import pytest
from harness import INITIATOR, MiB, pattern, wait_until
from harness.daemon import ONE_WAY, Chap, Daemon, discover, export, iserd, table
from harness.proxy import IscsiProxy, Pdu
from harness.raw import Raw
from harness.served import Served
from harness.tgt import Tgt

HOST = "iqn.2026-01.test.lab:Node7.AbC"
UPPER = "iqn.2026-01.test.lab:Store"
LOWER = UPPER.lower()
OF_UPPER, OF_LOWER = pattern(512, UPPER), pattern(512, LOWER)


def tgt_with(host, *names, default_identities=False):
    """Each target's disk starts with a pattern of its name."""
    tgt = Tgt(host)
    tgt.default_identities = default_identities
    for name in names:
        tgt.add(name, size=MiB).path.write_bytes(pattern(512, name))
    return tgt.start()


def sent(proxy, key):
    return [pdu.keys[key] for pdu in proxy.sent(Pdu.LOGIN) if key in pdu.keys]


def opens(daemon, name):
    return wait_until(lambda: daemon.read(name), f"{name} to open")


@pytest.mark.parametrize("name", [HOST, "lab-Client.0002"])
def test_the_initiators_name_is_sent_as_it_was_typed(host, name):
    tgt = tgt_with(host, LOWER)
    tgt.admit_only(name)
    proxy = IscsiProxy(host, tgt)
    daemon = Daemon(host, export("data", tgt.url(LOWER, via=proxy)), initiator={"name": name})
    assert opens(daemon, "data") == OF_LOWER
    assert "LUN 1" in daemon.command("discover", tgt.portal(proxy)).out
    assert set(sent(proxy, "InitiatorName")) == {name}


def test_an_access_list_in_lower_case_admits_a_name_with_capitals(host):
    tgt = tgt_with(host, LOWER)
    tgt.admit_only(HOST.lower())
    proxy = IscsiProxy(host, tgt)
    sections = [export("data", tgt.url(LOWER, via=proxy)), table("[[discover]]", portal=tgt.portal())]
    daemon = Daemon(host, *sections, initiator={"name": HOST})
    assert opens(daemon, "data") == opens(daemon, f"{LOWER}/1") == OF_LOWER
    assert daemon.lines(f"WARN.*logged in as {HOST.lower()}")

    before = len(sent(proxy, "InitiatorName"))
    proxy.cut()
    assert opens(daemon, "data") == OF_LOWER
    assert sent(proxy, "InitiatorName")[before:] == [HOST.lower()]


@pytest.mark.parametrize("answer", ["an initiator error", "a closed connection"])
def test_a_target_that_takes_no_capitals_gets_the_name_in_lower_case(host, answer):
    """SCST does the first on TCP, and either on iSER."""
    tgt = tgt_with(host, LOWER)

    def refuse_capitals(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY and sent(proxy, "InitiatorName")[-1] == HOST:
            if answer == "a closed connection":
                proxy.links[-1].cut()
            pdu.header[36:38] = b"\2\0"
        elif pdu.opcode == Pdu.TEXT_REPLY:
            pdu.keys = {"TargetName": LOWER}

    proxy = IscsiProxy(host, tgt, refuse_capitals)
    assert "LUN 1" in iserd(host, "discover", tgt.portal(proxy), "--initiator-name", HOST).out
    daemon = Daemon(host, export("data", tgt.url(UPPER, via=proxy)), initiator={"name": HOST})
    assert opens(daemon, "data") == OF_LOWER


def test_one_refusal_by_a_target_that_is_starting_does_not_change_the_name(host):
    tgt = tgt_with(host, LOWER)

    def refuse_the_first(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY and len(proxy.links) == 1:
            pdu.header[36:38] = b"\2\3"

    proxy = IscsiProxy(host, tgt, refuse_the_first)
    daemon = Daemon(host, export("data", tgt.url(LOWER, via=proxy)), initiator={"name": HOST})
    daemon.wait_up("data")
    assert sent(proxy, "InitiatorName") == [HOST, HOST.lower(), HOST]
    assert not daemon.lines("logged in as")


def test_our_target_admits_a_plain_name_and_lists_its_own_as_typed(host):
    served = Served(host, name=UPPER, allow=["Lab-Client.0002"])
    served.add(size=MiB)
    Daemon(host, str(served))
    assert Raw(host, served, "lab-client.0002").try_login(LOWER) == 0
    assert Raw(host, served, "lab-client.0003").try_login(UPPER) == 0x0202
    done = iserd(host, "discover", served.portal(), "--json", "--initiator-name", "Lab-Client.0002")
    assert [target["name"] for target in json.loads(done.out)["targets"]] == [UPPER]


def test_a_discovered_export_opens_in_its_targets_spelling_and_in_lower_case(host):
    tgt = tgt_with(host, UPPER)
    daemon = Daemon(host, table("[[discover]]", portal=tgt.portal()))
    assert opens(daemon, f"{UPPER}/1") == daemon.read(f"{LOWER}/1") == OF_UPPER
    assert daemon.paths() == {f"{LOWER}/1": [tgt.url(UPPER)]}

    handle = daemon.connect(f"{LOWER}/1")
    daemon.reload(iserd(host, "discover", tgt.portal(), "--toml", "--config", daemon.config).out)
    assert daemon.read(f"{UPPER}/1") == daemon.read(f"{LOWER}/1") == handle.pread(512, 0) == OF_UPPER


@pytest.mark.parametrize("default_identities", [True, False])
@pytest.mark.parametrize("source", ["paths", "discovery", "a printed config"])
def test_targets_that_differ_only_in_case_are_two(host, source, default_identities):
    tgt = tgt_with(host, UPPER, LOWER, default_identities=default_identities)
    if source == "paths":
        config = export(f"{UPPER}/1", tgt.url(UPPER)) + export(f"{LOWER}/1", tgt.url(LOWER))
    elif source == "discovery":
        config = table("[[discover]]", portal=tgt.portal())
    else:
        config = iserd(host, "discover", tgt.portal(), "--toml", "--initiator-name", INITIATOR).out
        assert len(tomllib.loads(config)["export"]) == len(discover(host, tgt.portal())) == 2
    daemon = Daemon(host, config)
    assert (opens(daemon, f"{UPPER}/1"), opens(daemon, f"{LOWER}/1")) == (OF_UPPER, OF_LOWER)


def test_a_name_in_lower_case_goes_to_the_target_that_spells_it_so(host):
    tgt = tgt_with(host, UPPER)
    daemon = Daemon(host, table("[[discover]]", portal=tgt.portal()))
    handle = daemon.connect(f"{LOWER}/1")
    tgt.add(LOWER, size=MiB).path.write_bytes(OF_LOWER)
    tgt.restart()
    daemon.reload(table("[[discover]]", portal=tgt.portal(), hold="100s"))
    wait_until(lambda: len(daemon.paths()) == 2, "the second target")
    assert (opens(daemon, f"{UPPER}/1"), opens(daemon, f"{LOWER}/1")) == (OF_UPPER, OF_LOWER)
    assert handle.pread(512, 0) == OF_UPPER

    names = daemon.state_dir / "discovery/names.json"
    wait_until(lambda: f"{LOWER}/1" in names.read_text(), "the names to be saved")
    assert daemon.stop() == 0
    del tgt.targets[LOWER]
    tgt.restart()
    daemon.start()
    assert opens(daemon, f"{UPPER}/1") == OF_UPPER
    assert list(daemon.paths()) == [f"{UPPER}/1"]


def test_a_target_that_is_away_is_not_replaced_by_its_name_in_lower_case(host):
    tgt = tgt_with(host, UPPER, LOWER)
    daemon = Daemon(host, export("data", tgt.url(UPPER)))
    assert opens(daemon, "data") == OF_UPPER
    wait_until((daemon.state_dir / "spellings.json").exists, "the spelling to be saved")
    assert daemon.stop() == 0
    del tgt.targets[UPPER]
    tgt.restart()
    daemon.start()
    both = Daemon(host, export("data", tgt.url(UPPER)), export("other", tgt.url(LOWER, lun=2)))
    for each in (daemon, both):
        each.wait_log("path is down.*Store.*not found")
        assert not each.is_up("data")

    misspelled = Daemon(host, export("data", tgt.url(UPPER)))
    assert opens(misspelled, "data") == OF_LOWER
    assert misspelled.lines(f"WARN.*but {LOWER} was")


def test_a_target_that_refuses_the_host_is_not_replaced_by_its_name_in_lower_case(host):
    tgt = tgt_with(host, LOWER)
    tgt.add(UPPER, size=MiB, chap=Chap("another-user", "another-secret-5"))
    tgt.restart()
    daemon = Daemon(host, export("data", tgt.url(UPPER), chap=ONE_WAY))
    daemon.wait_log("path is down.*authentication failed")
    assert not daemon.is_up("data")


def test_discovery_ends_a_login_to_the_wrong_spelling(host):
    tgt = tgt_with(host, UPPER, LOWER)
    tgt.admit_only(HOST)
    daemon = Daemon(host, export("data", tgt.url(UPPER)))
    daemon.wait_up("data")
    tgt.admin("-m", "target", "-o", "bind", "-t", 1, "-I", "ALL")
    daemon.reload(export("data", tgt.url(UPPER)), table("[[discover]]", portal=tgt.portal()))
    assert (opens(daemon, f"{UPPER}/1"), opens(daemon, f"{LOWER}/1")) == (OF_UPPER, OF_LOWER)
    daemon.wait_log("export data.*another disk")


def test_names_can_be_corrected_under_a_client(host):
    tgt = tgt_with(host, LOWER)
    tgt.admit_only(HOST.lower())
    proxy = IscsiProxy(host, tgt)
    daemon = Daemon(host, export("data", tgt.url(UPPER, via=proxy)), initiator={"name": HOST})
    handle, logins = daemon.connect("data"), proxy.logins()
    daemon.initiator["name"] = HOST.lower()
    daemon.reload(export("data", tgt.url(LOWER, via=proxy)))
    assert handle.pread(512, 0) == OF_LOWER and proxy.logins() == logins
    (target,) = json.loads(daemon.command("discover", f"{tgt.portal()}/{UPPER}", "--json").out)["targets"]
    assert target["luns"][0]["paths"] == [tgt.url(LOWER)]


def test_a_reload_changes_the_name_until_an_export_has_come_up(host):
    tgt = tgt_with(host, LOWER)
    tgt.admit_only(HOST)
    sections = [export("data", tgt.url(LOWER)), table("[[discover]]", portal=tgt.portal())]
    daemon = Daemon(host, *sections)
    daemon.wait_log("path is down")
    daemon.initiator["name"] = HOST
    daemon.reload(*sections)
    assert opens(daemon, "data") == opens(daemon, f"{LOWER}/1") == OF_LOWER

    daemon.initiator["name"] = INITIATOR
    refused = daemon.reload(*sections, check=False)
    assert refused.status == 1 and refused.lines(r"`name` under \[initiator\] cannot change while export")
    assert daemon.read("data") == OF_LOWER


def test_a_session_without_a_disk_logs_in_again_under_a_new_name(host):
    served = Served(host, allow=[{"name": INITIATOR, "luns": []}, HOST], chap=ONE_WAY)
    served.add(size=MiB)
    server = Daemon(host, str(served))
    section = export("data", served.url(), chap=ONE_WAY)
    daemon = Daemon(host, section)
    daemon.wait_log("cannot use")
    daemon.initiator["name"] = HOST
    daemon.reload(section)
    daemon.wait_up("data")
    assert [each["name"] for each in server.status()["targets"][0]["initiators"]] == [HOST.lower()]


def test_two_hosts_with_one_identity_say_so(host):
    served = Served(host)
    served.add(size=MiB)
    Daemon(host, str(served))
    first, clone = Daemon(host), Daemon(host)
    assert clone.stop() == 0
    shutil.copy(first.state_dir / "identity.json", clone.state_dir)
    clone.start()
    for twin in (first, clone):
        twin.reload(export("data", served.url()))

    def last_error(twin):
        return twin.status()["exports"][0]["paths"][0]["last_error"] or ""

    cause = f"keeps ending soon after each login.*initiator name {INITIATOR}"
    for twin in (first, clone):
        wait_until(lambda twin=twin: re.search(cause, last_error(twin)), "the cause in the status")
    assert clone.stop() == 0
    assert opens(first, "data") == bytes(512)
