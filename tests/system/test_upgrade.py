"""This build takes over what an earlier release left. `make test-upgrade` builds that, as ISERD_OLD.

To cover more of the config, add to LUNS or EXPORTS. Each entry is written to and checked.
"""

import json
import re
import signal

import pytest
from harness import TARGET, MiB, fio, kernel, pattern, scsi, wait_until
from harness.bench import OTHER
from harness.daemon import BINARY, MUTUAL, SHORT_QUARANTINE, Daemon, export, table
from harness.proxy import IscsiProxy, Pdu, Proxy
from harness.raw import GOOD, Raw, read10, write10
from harness.served import Served
from harness.tgt import Tgt

pytestmark = [
    pytest.mark.upgrade,
    pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"]),
]

# The keys of each LUN, from 1 on, beyond `path` and `size`.
LUNS = [{}, {"serial": "named-disk"}, {"block_size": 4096, "write_cache": False}]
# Each export's transport and keys. The first carries a file system, under load throughout.
EXPORTS = {
    "data": ("iscsi", {"attach": True}),
    "replayed": ("iser+tcp", {"attach": True, "durability": "replay"}),
    "digests": ("iscsi", {"attach": True, "header_digest": True}),
}
HOST, STORE = "iqn.2026-01.test.lab:Node7.AbC", "iqn.2026-01.test.lab:Store"
# What a hypervisor writes first: a known store is served whatever it holds.
DATA = b"QFI\xfb\0\0\0\3" + pattern(64 * 1024 - 8)


def upgrade(daemon, ending):
    assert not daemon.binary.samefile(BINARY)
    assert daemon.stop(ending) == (0 if ending == signal.SIGTERM else 128 + ending), daemon.log
    daemon.binary = BINARY
    daemon.start()


def test_a_target_keeps_its_data_identities_and_reservation(host, old, ending):
    target = Served(host, name=STORE, allow=["*"])
    disks = {lun: target.add(lun, 4 * MiB, **keys) for lun, keys in enumerate(LUNS, 1)}
    blocks = {lun: len(DATA) // disk.block_size for lun, disk in disks.items()}
    daemon = Daemon(host, str(target), binary=old)

    def identities(peer):
        return [(scsi.serial(peer, lun), scsi.naa(peer, lun), scsi.capacity(peer, lun)) for lun in disks]

    holder = Raw(host, target).login(luns=disks)
    before = identities(holder)
    for lun in disks:
        assert scsi.send(holder, write10(0, blocks[lun]), DATA, lun).status == GOOD
    # That release stores reservations only with APTPL.
    scsi.reserve(holder, 0xA1, persist=True)

    upgrade(daemon, ending)
    assert daemon.status()["healthy"]
    holder, fenced = Raw(host, target).login(luns=disks), Raw(host, target, OTHER).login()
    assert identities(holder) == before
    assert list(Raw(host, target).login(None, luns=()).send_targets()[0]) == [STORE.lower()]
    for lun in disks:
        assert holder.run(read10(0, blocks[lun]), len(DATA), lun).data == DATA
    assert scsi.registered_keys(fenced) == [0xA1] and fenced.write(0, DATA).status == scsi.CONFLICT
    assert scsi.reserve_out(holder, scsi.RELEASE, 0xA1, kind=scsi.EXCLUSIVE_ACCESS).status == GOOD
    assert fenced.write(0, DATA).status == GOOD


def test_objects_join_an_upgraded_state_folder_and_outlast_a_rollback(host, old, ending):
    target = Served(host)
    target.add()
    daemon = Daemon(host, str(target), export("data", target.url()), binary=old)
    daemon.connect("data").pwrite(DATA, 0)
    upgrade(daemon, ending)
    daemon.command("lun", "add", TARGET, 2, "--path", host.scratch / "added", "--size", "1MiB")
    daemon.command("export", "add", "added", target.url(lun=2), "--wait", "60s")
    daemon.connect("added").pwrite(DATA, 0)
    identities = [each["identity"] for each in daemon.status()["exports"]]
    records = [json.loads(each.read_text()) for each in (daemon.state_dir / "objects").iterdir()]
    assert [record["version"] for record in records] == [1, 1]

    daemon.stop(ending)
    daemon.binary = old
    daemon.start()
    assert daemon.connect("data").pread(len(DATA), 0) == DATA and list(daemon.paths()) == ["data"]
    upgrade(daemon, ending)
    assert [daemon.connect(name).pread(len(DATA), 0) for name in ("added", "data")] == [DATA, DATA]
    assert [each["identity"] for each in daemon.status()["exports"]] == identities


def test_names_with_capitals_keep_their_exports_and_sessions(host, old, ending):
    """tgt compares bytes. One target admits anybody, and one has the name that the old release sent."""
    tgt = Tgt(host)
    names = [STORE, f"{STORE}.Guarded", f"{STORE}.misspelled".lower(), f"{STORE}.ForCapitals"]
    for name in names:
        tgt.add(name, size=MiB).path.write_bytes(pattern(512, name))
    tgt.start().admit_only(HOST.lower(), tid=2)
    tgt.admit_only(HOST, tid=4)
    proxy = IscsiProxy(host, tgt)
    sections = [export(f"data{index}", tgt.url(name, via=proxy)) for index, name in enumerate(names[:2])]
    sections += [
        export("data2", tgt.url(names[2].upper(), via=proxy)),
        table("[[discover]]", portal=tgt.portal()),
    ]
    daemon = Daemon(host, *sections, initiator={"name": HOST}, binary=old)

    def observe():
        for index, name in enumerate(names[:3]):
            for export_name in (f"data{index}", f"{name.lower()}/1"):
                handle = daemon.connect(export_name)
                assert handle.pread(512, 0) == pattern(512, name)
                handle.pwrite(DATA, 4096)
        requests = [pdu for pdu in proxy.sent(Pdu.LOGIN) if pdu.keys.get("TargetName") in names]
        proxy.seen.clear()
        return {
            (bytes(pdu.header[8:14]), pdu.keys["InitiatorName"], pdu.keys["TargetName"]) for pdu in requests
        }

    before = observe()
    assert len(before) == 3
    upgrade(daemon, ending)
    assert observe() == before and not daemon.lines("could not be fenced")
    assert daemon.read(f"{STORE}/1") == pattern(512, STORE)
    assert daemon.connect(f"{names[3].lower()}/1").pread(512, 0) == pattern(512, names[3])


def test_a_source_fences_nothing_that_the_old_release_left_after_a_rollback(host, old, ending):
    tgt = Tgt(host)
    tgt.add(size=MiB)
    tgt.start()
    sourced = export("data", {"url": tgt.url(), "source": "127.0.0.2"}, quarantine=SHORT_QUARANTINE)
    daemon = Daemon(host, sourced)
    daemon.wait_up("data")
    daemon.stop(ending)

    daemon.configure(export("data", tgt.url(), quarantine=SHORT_QUARANTINE))
    daemon.binary = old
    daemon.start()
    daemon.wait_up("data")
    daemon.configure(sourced)
    upgrade(daemon, signal.SIGKILL)
    daemon.wait_log("could not be fenced, and its quarantine is over")
    assert not daemon.lines(r"from 127\.0\.0\.2 is fenced")


def logins(links):
    """The ISID and the initiator name of each connection's login, on TCP or iWARP."""
    found = set()
    for link in links:
        head = link.head["client"]
        if name := re.search(rb"InitiatorName=([^\0]+)\0", head):
            found.add((head[name.start() - 48 :][8:14], name[1]))
    return found


@pytest.mark.parametrize("own_name", [None, HOST])
def test_a_host_keeps_its_names_sessions_and_devices(host, guest, old, ending, own_name):
    target = Served(host, "iscsi", "iser+tcp", name=STORE if own_name else TARGET, allow=["*"], chap=MUTUAL)
    disks = [target.add(lun) for lun in range(1, len(EXPORTS) + 1)]
    server = Daemon(host, str(target), binary=old)
    proxy = Proxy(host, target, guest.host_address)
    sections = [
        export(name, f"{scheme}://{proxy.address}:{proxy.port}/{target.name}/{lun}", chap=MUTUAL, **keys)
        for lun, (name, (scheme, keys)) in enumerate(EXPORTS.items(), 1)
    ]
    mounted, *raw = links = [f"/dev/iserd/{name}" for name in EXPORTS]
    guest.run("modprobe nbd nbds_max=4")
    for link in links:
        guest.cleanup.callback(
            guest.run, f"! test -L {link} || {{ nbd-client -d $(readlink {link}); rm {link}; }}"
        )
    daemon = Daemon(guest, *sections, initiator={"name": own_name}, binary=old)

    def observe(first_link):
        status = wait_until(lambda: (now := daemon.status())["healthy"] and now, "every device", 120)
        return {
            "names": daemon.wait_log("initiator name").split("initiator name ")[1].lower(),
            "logins": logins(proxy.links[first_link:]),
            "exports": [
                (each["name"], each["identity"], each["device"]["node"]) for each in status["exports"]
            ],
        }

    before = observe(0)
    assert len(before["logins"]) >= 2
    (data := guest.shared / "data").write_bytes(DATA)
    folder = kernel.mount_new_ext4(guest, mounted)
    guest.run(f"""cp {data} {folder}/kept
        for link in {" ".join(raw)}; do dd if={data} of=$link bs=64k conv=fsync status=none; done""")

    options = ["--bssplit=4k/60:64k/40", "--fsync=16", "--ioengine=libaio", "--direct=1"]
    with fio.Load(guest, f"{folder}/file", *options, size=8 * MiB, depth=8) as load:
        first_link = len(proxy.links)
        upgrade(daemon, ending)
        assert observe(first_link) == before
        load.wait_progress()
        upgrade(server, ending)
        load.wait_progress()
    guest.run(f"""umount {folder}
        for link in {" ".join(raw)}; do
            dd if=$link bs=64k count=1 iflag=direct status=none | cmp - {data}
        done""")
    for name in EXPORTS:
        daemon.command("detach", name)
    host.run(f"e2fsck -fn {disks[0].path}; debugfs -R 'cat kept' {disks[0].path} | cmp - {data}")
    assert "I/O error" not in guest.console() and "EXT4-fs error" not in guest.console()
