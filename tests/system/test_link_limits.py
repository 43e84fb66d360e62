"""Each link has the limits of its own protocol and negotiation, and not those of the weakest target."""

import pytest
from harness import MiB, pattern, wait_until
from harness.daemon import Daemon, export, finish, start_write
from harness.metrics import Metrics
from harness.own import OwnTarget
from harness.proxy import IscsiProxy, Pdu


@pytest.mark.parametrize(("window", "outstanding"), [(40, 40), (200, 200), (400, 255)])
def test_tcp_fills_the_targets_window_up_to_its_own_limit(host, tgt, window, outstanding):
    def announce_window(pdu):  # tgt offers at most 129, but takes any number
        if pdu.opcode & 0x20:
            pdu.header[32:36] = ((pdu.word(28) + window - 1) % 2**32).to_bytes(4)

    metrics, proxy = Metrics(), IscsiProxy(host, tgt.start(), announce_window)
    daemon = Daemon(host, metrics.section, export("data", tgt.url(via=proxy), path_timeout="5m"))
    handles = [daemon.connect("data") for _ in range(3)]  # each may have 128 requests
    handles[0].pread(512, 0)
    (link,) = proxy.links
    link.hold()
    blocks = [pattern(512, number) for number in range(300)]
    writes = [start_write(handles[n % 3], block, 512 * n) for n, block in enumerate(blocks)]

    def all_have_arrived():
        for handle in handles:
            handle.poll(10)
        return metrics.value("export_in_flight") == len(blocks)

    def unanswered():  # of any kind, since the daemon's own REPORT LUNS may come among the writes
        return sum((pdu.opcode == Pdu.COMMAND) - pdu.has_status for pdu in list(proxy.seen))

    wait_until(all_have_arrived, "the writes to reach the daemon")
    wait_until(lambda: unanswered() >= outstanding, "the window to fill")
    assert unanswered() <= outstanding
    link.release()
    for n, write in enumerate(writes):
        finish(handles[n % 3], write)
    assert tgt.disk.read(0, 512 * len(blocks)) == b"".join(blocks)


def write_one_mib(host, disk, *paths):
    """Returns how many commands that took on the first path."""
    metrics = Metrics()
    daemon = Daemon(host, metrics.section, export("data", *paths))
    daemon.connect("data").pwrite(pattern(MiB), 0)
    assert disk.read(0, MiB) == pattern(MiB)
    return metrics.value("path_operations_total", 'op="write"', f'portal="{paths[0].rsplit("/", 2)[0]}"')


def test_tcp_is_not_bound_by_the_transfer_size_of_iser(host, tgt):
    assert write_one_mib(host, tgt.disk, tgt.start().url()) == 1


def test_iser_splits_at_512_kib(host):
    own = OwnTarget(host, "iser+tcp")
    assert write_one_mib(host, own.add(), own.start().url()) == 2


def test_an_iser_path_that_is_down_binds_its_exports_other_paths(host, tgt):
    url = tgt.start().url()
    assert (
        write_one_mib(host, tgt.disk, url, url.replace("iscsi", "iser+tcp").replace(str(tgt.port), "1")) == 2
    )
