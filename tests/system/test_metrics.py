"""The Prometheus page."""

import re
import socket

import pytest
from harness import ROOT, TARGET, MiB, pattern, wait_until
from harness.daemon import Daemon, export, finish, is_done, start_write
from harness.metrics import Metrics
from harness.proxy import Proxy
from harness.served import Served
from harness.tgt import Tgt

import nbd


def busy_daemon(host, metrics, name="data"):
    target = Served(host, "iser+tcp")
    target.add(size=MiB)
    daemon = Daemon(host, metrics.section, str(target), export(name, target.url()))
    daemon.wait_log("export is up")
    handle = nbd.NBD()
    handle.set_export_name(name)
    handle.connect_unix(str(daemon.socket))
    for _ in range(3):
        handle.pwrite(pattern(4096), 0)
    handle.pread(8192, 0)
    handle.flush()
    handle.shutdown()
    return daemon


def test_each_layer_counts_what_was_done(host):
    metrics = Metrics()
    busy_daemon(host, metrics)
    for sort in ("export", "path", "lun"):
        assert metrics.value(f"{sort}_up") == 1
        assert re.findall(rf"^iserd_{sort}_errors_total.* (\S+)$", metrics.page(), re.MULTILINE) == ["0"] * 4
        for op, operations, length in [("write", 3, 12288), ("read", 1, 8192), ("flush", 1, 0)]:
            label = f'op="{op}"'
            assert metrics.value(f"{sort}_operations_total", label) == operations, (sort, op)
            assert metrics.value(f"{sort}_bytes_total", label) == length, (sort, op)
            assert metrics.value(f"{sort}_latency_seconds_bucket", label, 'le="+Inf"') == operations
    assert 0 < metrics.value("export_latency_seconds_sum", 'op="write"') < 300
    assert metrics.value("lun_size_bytes", f'target="{TARGET}"', 'lun="1"') == MiB
    assert metrics.value("target_sessions") == 1


def test_promtool_accepts_the_page_whatever_the_names(host):
    metrics = Metrics()
    busy_daemon(host, metrics, 'a "b" \\c} é')
    assert metrics.value("export_up", r'export="a \"b\" \\c} é"') == 1
    (host.scratch / "page").write_text(metrics.page())
    checked = host.run("promtool check metrics <page")
    assert not checked.out and not checked.log


def test_the_manual_lists_exactly_these_series(host):
    metrics = Metrics()
    busy_daemon(host, metrics)
    listed = set()
    for name in re.findall(r"^\| `(iserd_\S+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE):
        listed |= {name.replace("SORT", sort) for sort in ("export", "path", "lun", "initiator")}
    listed -= {"iserd_initiator_up", "iserd_initiator_healthy"}
    listed -= {"iserd_path_limit", "iserd_path_throttled_seconds_total"}
    assert set(re.findall(r"^# TYPE (\S+)", metrics.page(), re.MULTILINE)) == listed


def test_an_outage_shows_as_held_io_and_a_reconnect(host, tgt):
    metrics, proxy = Metrics(), Proxy(host, tgt.start())
    daemon = Daemon(host, metrics.section, export("data", tgt.url(via=proxy)))
    handle = daemon.connect("data")
    handle.pwrite(pattern(512), 0)
    proxy.down()
    daemon.wait_log("export has no path")
    write = start_write(handle, pattern(512), 512)
    assert not is_done(handle, write)
    wait_until(lambda: metrics.value("export_held") == 1, "the write to be held")
    waiting = re.findall(r'^iserd_export_requests{.*state="(\w+)"} ([^0]\S*)$', metrics.page(), re.MULTILINE)
    assert waiting == [("path", "1")]
    assert metrics.value("export_up") == metrics.value("path_up") == 0
    proxy.up()
    finish(handle, write)
    assert metrics.value("path_reconnects_total") == metrics.value("export_unflushed_writes_total") == 1
    assert metrics.value("path_operations_total", 'op="write"') == 2
    assert metrics.value("export_requests", 'state="path"') == 0


def test_a_write_in_doubt_shows_as_waiting_for_a_fence(host, tgt):
    metrics, lost, other = Metrics(), Proxy(host, tgt.start()), Tgt(host)
    other.share(tgt.disk, f"{TARGET}-b")
    paths = tgt.url(via=lost), other.start().url(f"{TARGET}-b")
    daemon = Daemon(host, metrics.section, export("data", *paths, quarantine="1h"))
    wait_until(lambda: daemon.status()["healthy"], "both paths")
    handle = daemon.connect("data")
    (link,) = lost.links
    link.hold()
    first, second = (start_write(handle, pattern(512), 0) for _ in range(2))
    wait_until(lambda: metrics.value("export_requests", 'state="overlap"') == 1, "the second write")
    assert metrics.value("export_requests", 'state="target"') == 1
    lost.down()
    wait_until(lambda: metrics.value("export_requests", 'state="fence"') == 1, "the first write")
    lost.up()
    finish(handle, first)
    finish(handle, second)


def test_a_reload_opens_and_closes_the_port(host):
    metrics, daemon = Metrics(), Daemon(host)
    for _ in range(2):
        with pytest.raises(OSError, match="refused"):
            metrics.page()
        daemon.reload(metrics.section)
        assert metrics.value("build_info") == 1
        daemon.reload()


def test_bad_and_idle_scrapers_keep_nobody_out(host):
    metrics = Metrics()
    Daemon(host, metrics.section)

    def connect():
        return host.cleanup.enter_context(socket.create_connection(("127.0.0.1", metrics.port), 30))

    for _ in range(50):
        connect()
    for request, status in [
        (b"GET / HTTP/1.1\r\n\r\n", b"404"),
        (b"POST /metrics HTTP/1.1\r\n\r\n", b"405"),
        (b"\x00\x01\r\n\r\n", b"400"),
        (b"GET /".ljust(8192, b"x"), b"431"),
    ]:
        client = connect()
        client.sendall(request)
        assert client.recv(4096).split()[1] == status
    assert metrics.value("build_info") == 1
