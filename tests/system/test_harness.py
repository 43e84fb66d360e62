"""The harness's checks must be able to fail."""

import contextlib
import os

import pytest
from harness import fio, wait_until
from harness.lab import Guest
from harness.tgt import Tgt


def qemu_nbd(host, url):
    socket = host.scratch / "qemu.nbd"
    host.spawn(["qemu-nbd", "-t", "-f", "raw", "--cache=none", "-k", socket, url])
    wait_until(socket.exists, "qemu-nbd")
    return f"nbd+unix:///?socket={socket}"


def test_fio_notices_data_that_missed_the_backing_file(host):
    tgt = Tgt(host)
    disk, other = tgt.add(), tgt.add(lun=2)
    uri = qemu_nbd(host, tgt.start().url())
    fio.verify(host, uri, backing=disk)
    with pytest.raises(AssertionError, match="bad magic"):
        fio.verify(host, uri, backing=other)


def test_a_load_notices_data_that_changes_under_it(host):
    tgt = Tgt(host)
    disk = tgt.add()
    load = fio.Load(host, qemu_nbd(host, tgt.start().url()))
    load.wait_progress()

    def noticed():
        os.truncate(disk.path, 0)
        os.truncate(disk.path, disk.size)
        return not load.process.running

    wait_until(noticed, "fio to fail")
    with pytest.raises(AssertionError):
        load.wait_progress()
    assert load.process.status != 0


def test_a_warning_of_the_guests_kernel_fails_the_test(lab, guest):
    with pytest.raises(AssertionError, match="made_up_function"), contextlib.ExitStack() as cleanup:
        warned = Guest(lab, guest.shared, cleanup)
        warned.run("echo '<4>WARNING: CPU: 0 PID: 1 at made_up_function' >/dev/kmsg")
        wait_until(lambda: "made_up_function" in warned.console(), "the warning")
    assert not lab.running
