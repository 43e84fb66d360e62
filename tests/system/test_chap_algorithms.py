"""The choice of a CHAP algorithm in both roles, and the further offers after a refusal."""

import dataclasses

import pytest
from harness import TARGET
from harness.daemon import MUTUAL, ONE_WAY, Daemon, discover, export, iserd
from harness.nbdkit import Nbdkit
from harness.own import OwnTarget
from harness.pairings import serve
from harness.proxy import IscsiProxy, Pdu

EVERY = "8,6,5,7"


def limited(algorithms, chap=ONE_WAY):
    return chap.config() | {"algorithms": algorithms}


def offers(proxy, key="CHAP_A"):
    return [pdu.keys[key] for pdu in proxy.sent(Pdu.LOGIN) if key in pdu.keys]


def failure(tgt, via=None, **keys):
    return Daemon(tgt.machine, export("data", tgt.url(via=via), **keys)).wait_log("path is down")


def with_status(status):
    def refuse(pdu, _):
        pdu.with_word(36, status << 16).keys = {}

    return refuse


def with_algorithm(value):
    def refuse(pdu, _):
        pdu.keys |= {"CHAP_A": value}

    return refuse


def hang_up(_, proxy):
    proxy.links[-1].cut()


REFUSALS = {
    "authentication failure": with_status(0x0201),
    "target error": with_status(0x0300),
    "Reject": with_algorithm("Reject"),
    "the list again": with_algorithm(EVERY),
    "a close": hang_up,
}


def taking_only(offer, refuse, tgt, chap=ONE_WAY):
    """A proxy that refuses any other CHAP_A."""

    def rewrite(pdu):
        if pdu.opcode == Pdu.LOGIN and "CHAP_A" in pdu.keys:
            pdu.keys |= {"CHAP_A": 5}
        elif pdu.opcode == Pdu.LOGIN_REPLY and "CHAP_A" in pdu.keys and offers(proxy)[-1] != offer:
            refuse(pdu, proxy)

    tgt.targets[TARGET].chap = tgt.discovery_chap = chap
    proxy = IscsiProxy(tgt.machine, tgt.start(), rewrite)
    return proxy


@pytest.mark.parametrize("refuse", REFUSALS.values(), ids=REFUSALS)
def test_a_target_that_takes_only_a_lone_md5_works(host, tgt, refuse):
    proxy = taking_only("5", refuse, tgt, MUTUAL)
    assert serve(tgt, via=proxy, chap=MUTUAL).connect("data").pread(512, 0) == bytes(512)
    assert offers(proxy) == [EVERY, "5"]
    assert discover(host, tgt.portal(via=proxy), MUTUAL)[0]["luns"]
    assert offers(proxy)[2:4] == [EVERY, "5"]


@pytest.mark.parametrize("refuse", [*REFUSALS.values(), with_algorithm(5)], ids=[*REFUSALS, "MD5 anyway"])
def test_a_forbidden_md5_is_never_used_and_the_message_says_why(tgt, refuse):
    proxy = taking_only("5", refuse, tgt)
    assert "CHAP algorithms SHA256,SHA1" in failure(tgt, proxy, chap=limited(["sha256", "SHA-1"]))
    assert set(offers(proxy)) == {"7,6"} and not offers(proxy, "CHAP_R")


def test_a_target_that_refuses_md5_too_is_told_of_the_whole_offer(tgt):
    proxy = taking_only("none", with_status(0x0201), tgt)
    assert "none of the CHAP algorithms SHA3-256,SHA1,MD5,SHA256" in failure(tgt, proxy, chap=ONE_WAY)
    assert offers(proxy)[:2] == [EVERY, "5"]


def test_a_wrong_secret_brings_no_further_offer(tgt):
    proxy = taking_only(EVERY, None, tgt)
    wrong = dataclasses.replace(ONE_WAY, secret="not-the-secret-333")
    assert "authentication failed" in failure(tgt, proxy, chap=wrong)
    assert set(offers(proxy)) == {EVERY}


def test_tgts_reading_of_sha256_is_named(tgt):
    tgt.targets[TARGET].chap = ONE_WAY
    assert "takes SHA256 to mean SHA1" in failure(tgt.start(), chap=limited("SHA256,MD5"))


def test_the_flag_and_the_plugin_parameter_choose_the_offer(host, tgt):
    proxy = taking_only("6,5", None, tgt)
    iserd(host, "discover", tgt.portal(via=proxy), *ONE_WAY.flags(host), "--chap-algorithms", "SHA1,md5")
    from_tool = len(offers(proxy))
    credentials = [f"user={ONE_WAY.user}", f"password={ONE_WAY.secret}"]
    server = Nbdkit(host, tgt.url(via=proxy), *credentials, "chap-algorithms=sha1,MD5")
    assert server.connect().pread(512, 0) == bytes(512)
    assert 0 < from_tool < len(offers(proxy)) and set(offers(proxy)) == {"6,5"}


def test_our_target_can_forbid_md5(host):
    own = OwnTarget(host)
    own.add(chap=limited(["sha256", "sha1"], MUTUAL))
    own.discovery_chap = limited("sha3-256")
    proxy = IscsiProxy(host, own.start())
    assert serve(own, via=proxy, chap=MUTUAL).stop() == 0
    assert [pdu.keys["CHAP_A"] for pdu in proxy.sent(Pdu.LOGIN_REPLY) if "CHAP_A" in pdu.keys] == ["7"]
    assert discover(host, own.portal(), ONE_WAY)[0]["luns"]

    assert "none of the CHAP algorithms MD5" in failure(own, chap=limited("md5"))
    own.daemon.wait_log("shares no CHAP algorithm.*offers MD5, and SHA256,SHA1")
    url = own.portal().replace("//", f"//{ONE_WAY.user}%{ONE_WAY.secret}@")
    assert host.run(["iscsi-ls", url], check=False).status != 0
    own.daemon.wait_log("discovery.*shares no CHAP algorithm")


@pytest.mark.parametrize(
    ("chap", "methods"), [(None, ["None,CHAP", "None"]), (MUTUAL, ["CHAP,None", "CHAP"])]
)
def test_a_target_that_prefers_the_other_method_is_offered_only_ours(host, tgt, chap, methods):
    def prefer_the_second(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY and "AuthMethod" in pdu.keys:
            pdu.keys |= {"AuthMethod": offers(proxy, "AuthMethod")[-1].split(",")[-1]}

    tgt.targets[TARGET].chap = chap
    proxy = IscsiProxy(host, tgt.start(), prefer_the_second)
    serve(tgt, via=proxy, chap=chap)
    assert offers(proxy, "AuthMethod") == methods
