"""Boot firmware as the target's initiator: it answers no pings, and idles for as long as a menu is shown."""

import ctypes
import itertools
import os
import socket
import struct
import time

import pytest
from harness import SOAK, TARGET, MiB, ipxe, kernel, pattern, raw, scaled, scsi
from harness.boot_sector import SECTOR, boot_sector
from harness.daemon import MUTUAL, Daemon
from harness.ipxe import Ipxe
from harness.proxy import Pdu
from harness.raw import Raw
from harness.served import Served

# In full, longer than the watchdog or the kernel's keepalive would wait for any other initiator.
IDLE_SECONDS = scaled(1, 200)
SO_ATTACH_FILTER, BPF_RET = 26, 6


def change_luns(daemon, target):
    """Adds a LUN, enlarges LUN 1 and removes the new one, and yields after each."""
    target.add(2, MiB)
    yield daemon.reload(str(target))
    target.luns[1]["size"] += MiB
    yield daemon.reload(str(target))
    del target.luns[2]
    yield daemon.reload(str(target))


def drop_all_packets(peer):
    program = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RET, 0, 0, 0))
    peer.socket.setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program))
    )


@pytest.mark.parametrize("chap", [None, MUTUAL], ids=["open", "chap"])
def test_ipxe_boots_and_keeps_its_disk_while_it_waits(host, chap):
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("no access to /dev/net/tun")
    machine = Ipxe(host)
    target = Served(host, address=ipxe.HOST_ADDRESS, chap=chap)
    disk = target.add(size=16 * MiB)  # The BIOS interface needs a whole cylinder.
    disk.path.write_bytes(boot_sector(host))
    daemon = Daemon(host, str(target))
    machine.boot(target, chap=chap)
    seeds = itertools.count()

    def use_disk():
        data = pattern(SECTOR, next(seeds))
        with disk.path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), data, SECTOR)
            assert machine.copy_sector() == data == os.pread(file.fileno(), SECTOR, 2 * SECTOR)

    use_disk()
    for _ in change_luns(daemon, target):
        use_disk()
    list(change_luns(daemon, target))
    time.sleep(IDLE_SECONDS)
    use_disk()
    # iPXE would hide the loss of its session with a new login.
    assert len(daemon.lines("logged in")) == 1 and not daemon.lines("session of .* ended")

    daemon.kill()
    daemon.start()
    use_disk()


def test_other_firmware_gets_one_ping_and_stays_while_its_tcp_answers(host):
    target = Served(host)
    target.add(size=MiB)
    daemon = Daemon(host, str(target))
    waiting, dead = (Raw(host, target, isid=isid).login() for isid in (1, 2))
    waiting.answers_pings = False
    drop_all_packets(dead)
    list(change_luns(daemon, target))
    assert waiting.receive().opcode == Pdu.NOP_IN
    assert waiting.is_silent()
    if SOAK:
        daemon.wait_log(f":{dead.socket.getsockname()[1]} .* ended: .*not answered a ping", timeout=120)
        time.sleep(IDLE_SECONDS)
        assert waiting.receive().opcode == Pdu.NOP_IN
    assert scsi.is_ready(waiting)
    assert waiting.write(0, pattern(SECTOR)).status == raw.GOOD


def test_linux_finds_a_new_lun_though_it_sends_no_pings(host, guest):
    target = Served(host, address=guest.host_address)
    target.add(size=MiB)
    daemon = Daemon(host, str(target))
    no_pings = {"node.conn[0].timeo.noop_out_interval": 0}
    kernel.OpenIscsi(guest, "tcp").login(target.authority, TARGET, settings=no_pings)
    target.add(2, MiB)
    daemon.reload(str(target))
    guest.run(f"{kernel.WAIT_FOR_DISK}wait_for_disk '/sys/class/iscsi_session/*/device/target*/*:2/block/*'")
