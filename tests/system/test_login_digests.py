"""Targets that insist on a digest, in discovery or in a session, and lists that need a long PDU."""

import socket

from harness import TARGET, MiB
from harness.daemon import Daemon, discover, export, iserd, table
from harness.istgt import Istgt
from harness.machine import free_port
from harness.pairings import against
from harness.proxy import IscsiProxy, Pdu, Proxy


class LoginProxy(IscsiProxy):
    """Rewrites logins, and relays what follows as bytes, since it may have digests."""

    def _messages(self, source, side):
        while (first := source.recv(1, socket.MSG_PEEK)) and first[0] & 0x1F == Pdu.LOGIN:
            header = source.recv(48, socket.MSG_WAITALL)
            length = int.from_bytes(header[5:8])
            pdu = Pdu(header, source.recv(length + -length % 4, socket.MSG_WAITALL)[:length])
            self.seen.append(Pdu(header, pdu.data))
            self.rewrite(pdu)
            yield bytes(pdu)
        yield from Proxy._messages(self, source, side)


def insisting_on(*digests):
    """Leaves the target no choice wherever CRC32C is offered, which is in discovery."""

    def rewrite(pdu):
        if pdu.opcode == Pdu.LOGIN:
            pdu.keys |= {key: "CRC32C" for key in digests if "CRC32C" in pdu.keys.get(key, "")}

    return rewrite


def picked(proxy):
    return {
        key for pdu in proxy.sent(Pdu.LOGIN_REPLY) for key, value in pdu.keys.items() if value == "CRC32C"
    }


def test_discovery_uses_the_digests_that_a_target_insists_on(host):
    istgt = Istgt(host)
    istgt.add(lun=0)
    istgt.start()
    for_tool = LoginProxy(host, istgt, insisting_on("HeaderDigest", "DataDigest"))
    for_daemon = LoginProxy(host, istgt, insisting_on("DataDigest"))
    daemon = Daemon(host, table("[[discover]]", portal=istgt.portal(via=for_daemon)))
    assert discover(host, istgt.portal(via=for_tool))[0]["luns"]
    assert daemon.connect(f"{TARGET}/0").pread(512, 0) == bytes(512)
    assert (picked(for_tool), picked(for_daemon)) == ({"HeaderDigest", "DataDigest"}, {"DataDigest"})


@against("lio")
def test_the_digest_over_which_a_login_is_refused_is_named(host, peer):
    """LIO gives a status that says nothing of digests."""
    causes = {
        "insists on a header digest": ({"HeaderDigest": "CRC32C"}, {}),
        "insists on a data digest": ({"DataDigest": "CRC32C"}, {"header_digest": True}),
        "declined the data digest": ({"DataDigest": "None"}, {"data_digest": True}),
    }
    exports = []
    for number, (parameters, keys) in enumerate(causes.values()):
        peer.add(f"{TARGET}{number}", size=MiB, parameters=parameters)
        exports.append(export(f"data{number}", peer.url(f"{TARGET}{number}"), **keys))
    peer.start()
    daemon = Daemon(host, *exports)
    for number, cause in enumerate(causes):
        assert cause in daemon.wait_log(f"path is down.*{TARGET}{number}")


def test_a_refusal_that_is_not_about_digests_stays_what_it_was(host, tgt):
    def refuse(pdu):
        if pdu.opcode == Pdu.LOGIN_REPLY and pdu.header[1] == 0x87:
            pdu.with_word(36, 0x0200_0000)

    proxy = IscsiProxy(host, tgt.start(), refuse)
    assert "0x0200" in Daemon(host, export("data", tgt.url(via=proxy))).wait_log("path is down")
    assert [pdu.header[1] for pdu in proxy.sent(Pdu.LOGIN)[:4]] == [0x81, 0x87, 0x81, 0x04]


def test_a_list_that_a_target_cannot_split_arrives_whole(host):
    """istgt cuts its list off at the initiator's segment length."""
    istgt = Istgt(host)
    names = [f"{TARGET}-{number:02}-{'long' * 45}" for number in range(40)]
    for name in names:
        istgt.add(name, lun=0, size=MiB)

    def no_sessions(pdu):
        """Each would take a second."""
        if pdu.opcode == Pdu.TEXT_REPLY:
            proxy.refuse()
            lists.append(pdu.data)
            pdu.data = pdu.data.replace(f":{istgt.port},".encode(), f":{closed},".encode())

    lists, closed = [], free_port()
    proxy = IscsiProxy(host, istgt.start(), no_sessions)
    result = iserd(host, "discover", istgt.portal(via=proxy), check=False)
    assert all(name in result.out for name in names)
    assert len(lists) == 1 and len(lists[0]) > 8192


def test_a_list_in_many_pdus_arrives_whole(host, tgt):
    def short_segments(pdu):
        if pdu.opcode == Pdu.LOGIN and "MaxRecvDataSegmentLength" in pdu.keys:
            pdu.keys |= {"MaxRecvDataSegmentLength": 512}

    for number in range(6):
        tgt.add(f"{TARGET}-{number}-{'long' * 45}", size=MiB)
    proxy = IscsiProxy(host, tgt.start(), short_segments)
    assert {target["name"] for target in discover(host, tgt.portal(via=proxy))} == set(tgt.targets)
    assert len(proxy.sent(Pdu.TEXT_REPLY)) > 1
