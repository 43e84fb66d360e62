"""fio with verification. Every run proves that it moved data, since fio passes when it moves none."""

import json
import signal

from . import MiB, scaled, wait_until

# Every size class from one sector to 4 MiB, most of them no power of two.
ALL_SIZES = "--bssplit=512/20:1536/10:4k/15:8704/10:65k/15:260k/10:513k/8:1m/6:2049k/3:4m/3"


def _command(where, size, depth, options):
    where = str(where)
    if where.startswith("nbd"):
        engine = ["--ioengine=nbd", f"--uri={where}"]
    elif where.startswith("/dev/") and not where.startswith("/dev/shm/"):
        engine = ["--ioengine=libaio", "--direct=1", f"--filename={where}", "--allow_file_create=0"]
    else:
        engine = ["--ioengine=psync", f"--filename={where}"]
    return [
        *("fio", "--name=verify", "--thread", *engine, f"--size={size}", f"--iodepth={depth}"),
        *("--rw=randwrite", "--verify=xxhash", "--verify_fatal=1", "--verify_state_save=0"),
        *("--disable_lat=1", "--disable_clat=1", "--disable_slat=1", "--clocksource=clock_gettime"),
        *options,
    ]


def _report(process):
    assert process.status == 0, process.describe()
    (job,) = json.loads(process.out[process.out.index("{") :])["jobs"]
    assert job["error"] == 0, process.describe()
    return job


def verify(machine, where, *options, size=None, depth=32, backing=None):
    """Writes `size` bytes at random and reads them back. By default, in blocks of 512 B to 4 MiB.

    `where` is an NBD URI, a block device or a file. `backing` is the disk behind it: reading that
    as well catches a wrong offset that reads and writes share.
    """
    size = size or scaled(24 * MiB, 256 * MiB)
    options = [*(options or [ALL_SIZES]), "--output-format=json"]
    job = _report(machine.run(_command(where, size, depth, options), check=False, timeout=600))
    written = job["write"]["io_bytes"]
    assert written >= size * 0.9 and job["read"]["io_bytes"] == written
    if backing:
        command = _command(backing.path, size, 1, [*options, "--verify_only", "--allow_file_create=0"])
        job = _report(backing.machine.run(command, check=False, timeout=600))
        assert job["read"]["io_bytes"] == written


class Load:
    """Verifying fio in the background, to have faults happen under it.

    with Load(host, uri) as load:   # returns once data is moving
        target.restart()
        load.wait_progress()        # leaving the block asserts that fio saw no error
    """

    # Fields of fio's terse format, version 3.
    ERROR, READ_KIB, WRITTEN_KIB = 4, 5, 46
    # fio's exit status after a signal. It adds one for each job that has failed.
    INTERRUPTED = 128

    def __init__(self, machine, where, *options, size=16 * MiB, depth=32):
        options = [
            *(options or ["--bssplit=512/20:4k/40:17k/25:64k/10:300k/5"]),
            *("--time_based", "--runtime=1h", "--verify_backlog=64"),
            *("--output-format=terse", "--status-interval=200ms"),
        ]
        self.process = machine.spawn(_command(where, size, depth, options))

    def _samples(self):
        lines = self.process.out.splitlines(keepends=True)
        return [line.split(";") for line in lines if line.startswith("3;") and line.endswith("\n")]

    def wait_progress(self, timeout=90):
        """Waits until fio has both written and verified data after this call."""
        # The next sample may have been taken before the call.
        first = len(self._samples()) + 1

        def moved():
            assert self.process.running, self.process.describe()
            samples = self._samples()[first:]
            return samples and all(
                int(samples[-1][field]) > int(samples[0][field])
                for field in (self.READ_KIB, self.WRITTEN_KIB)
            )

        wait_until(moved, "fio to move data", timeout)

    def stop(self):
        """fio waits for the requests in flight, and checks them too.

        Its trigger file is no safe way to stop it: the jobs then free their files while it reads those.
        """
        assert self.process.running, self.process.describe()
        self.process.signal(signal.SIGTERM)
        assert self.process.wait(120) == self.INTERRUPTED, self.process.describe()
        assert self._samples()[-1][self.ERROR] == "0" and not self.process.lines("verify|error")

    def __enter__(self):
        self.wait_progress()
        return self

    def __exit__(self, failure, *_):
        if failure:
            self.process.kill()
        else:
            self.stop()
