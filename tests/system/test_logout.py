"""How the initiator ends its sessions, which must do a target no harm."""

import time

import pytest
from harness import INITIATOR, scaled, wait_until
from harness.daemon import Daemon, discover, export, iserd, table
from harness.lio import Lio
from harness.nbdkit import Nbdkit
from harness.own import OwnTarget
from harness.pairings import against
from harness.proxy import IscsiProxy, Pdu, Proxy
from harness.raw import LOGOUT_REPLY

# iserd waits for a second. Load can only lengthen the time that the proxy sees.
LEAST_WAIT = 0.9


class IserProxy(Proxy):
    """Follows the PDUs on the built-in iWARP. With `stays_open`, the target seems never to close."""

    def __init__(self, host, peer, stays_open=False):
        self.stays_open = stays_open
        self.seen = []
        self.closers = []  # the side that closed first, for each session that logged out
        self.waits = []  # from each Logout Response to the initiator's close
        self._answered = {}
        super().__init__(host, peer)

    def _pump(self, link, side):
        if side == "server" and self.stays_open:
            link.cut = lambda: None
        super()._pump(link, side)

    def _messages(self, source, side):
        link = next(link for link in self.links if getattr(link, side) is source)
        try:
            with source.makefile("rb") as stream:
                if start := stream.read(20):
                    yield start + stream.read(int.from_bytes(start[18:]))
                while prefix := stream.read(2):
                    length = int.from_bytes(prefix)
                    frame = stream.read(length + -(length + 2) % 4 + 4)
                    if length >= 94 and frame[1] & 0x0F in (3, 4):  # the kinds of Send
                        self.seen.append(Pdu(frame[46:94], frame[94:length]))
                        if self.seen[-1].opcode == LOGOUT_REPLY:
                            self._answered[link] = time.monotonic()
                    yield prefix + frame
        finally:
            if link in self._answered and not link.closed.is_set():
                self.closers.append(side)
            if link in self._answered and side == "client":
                self.waits.append(time.monotonic() - self._answered[link])


def start(host, **options):
    target = OwnTarget(host, "iser+tcp")
    target.add()
    return target, IserProxy(host, target.start(), **options)


@against("own", "own-iwarp")
def test_discovery_ends_without_a_logout(host, peer):
    peer.add()
    proxy = (IscsiProxy if peer.scheme == "iscsi" else IserProxy)(host, peer.start())
    # The listing names the target's own port, so only discovery passes through the proxy.
    assert discover(host, peer.portal(via=proxy))[0]["luns"]
    daemon = Daemon(host, table("[[discover]]", portal=peer.portal(via=proxy)))
    daemon.wait_log("export is up")
    daemon.command("doctor", check=False)
    assert daemon.stop() == 0
    wait_until(lambda: all(link.closed.is_set() for link in proxy.links), "the sessions to end")
    requests = [pdu.opcode for pdu in proxy.seen if pdu.opcode < Pdu.NOP_IN]
    assert set(requests) == {Pdu.LOGIN, Pdu.TEXT} and requests.count(Pdu.TEXT) >= 3
    assert peer.daemon.stop() == 0
    assert not peer.daemon.lines("(WARN|ERROR).*" + INITIATOR)


def by_stop(host, url):
    daemon = Daemon(host, export("data", url))
    daemon.wait_up("data")
    assert daemon.stop() == 0


def by_reload(host, url):
    daemon = Daemon(host, export("data", url))
    daemon.wait_up("data")
    daemon.reload(export("data", url, path_timeout="20s"))
    daemon.wait_log("path is up", 2)
    daemon.reload()


def by_discover(host, url):
    discover(host, url.removesuffix("/1"))


def by_perf(host, url):
    iserd(host, "perf", url, "--duration", "10ms", "--initiator-name", INITIATOR)


def by_plugin(host, url):
    server = Nbdkit(host, url)
    server.connect().pread(512, 0)  # its trial login is over, and it has logged in for good
    server.stop()


@pytest.mark.parametrize(
    ("log_out", "logouts"), [(by_stop, 1), (by_reload, 2), (by_discover, 1), (by_perf, 1), (by_plugin, 2)]
)
def test_an_iser_target_gets_a_bounded_time_to_close_first(host, log_out, logouts):
    target, proxy = start(host, stays_open=True)
    log_out(host, target.url(via=proxy))
    wait_until(lambda: len(proxy.waits) == logouts, "the initiator to close")
    assert min(proxy.waits) >= LEAST_WAIT


def test_iserd_as_an_iser_target_closes_first(host):
    target, proxy = start(host)
    by_stop(host, target.url(via=proxy))
    assert proxy.closers[0] == "server"
    assert "logged out" in target.daemon.wait_log("the session of .* ended")


def test_nothing_follows_a_logout(host, tgt):
    def ping_instead(pdu):
        if pdu.opcode != LOGOUT_REPLY:
            return None
        pdu.header[0] = Pdu.NOP_IN
        return pdu.with_word(16, 0xFFFF_FFFF).with_word(20, 1)

    proxy = IscsiProxy(host, tgt.start(), ping_instead)
    by_stop(host, tgt.url(via=proxy))
    assert proxy.sent(LOGOUT_REPLY)
    assert [pdu.opcode for pdu in proxy.seen if pdu.opcode < Pdu.NOP_IN][-1] == Pdu.LOGOUT


def test_logouts_do_not_upset_lio_on_siw(host, guest):
    guest.rdma("siw")
    lio = Lio(guest, "iser+tcp")
    lio.add()
    lio.start()
    for _ in range(scaled(20, 500)):
        assert discover(host, lio.portal())[0]["luns"]
    assert "iscsit_release_cmd" not in guest.console()
