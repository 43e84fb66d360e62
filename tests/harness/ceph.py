"""A real Ceph cluster on loopback: one monitor, and one OSD whose store is in memory."""

import contextlib
import json
import signal
import uuid
from datetime import datetime

from . import MiB, wait_until
from .machine import free_port
from .peer import Disk

POOL = "disks"
USER = "iserd"
# What docs/ceph.md asks for.
PERMISSIONS = {"mon": "profile rbd", "osd": f"profile rbd pool={POOL}"}

SETTINGS = """
[global]
fsid = {fsid}
mon host = v2:{address}:{port}
public addr = {address}
run dir = {folder}
crash dir = {folder}
admin socket =
log to file = false
mon cluster log to file = false
mon cluster log to stderr = false
osd pool default size = 1
osd pool default pg autoscale mode = off
mon allow pool size one = true
auth allow insecure global id reclaim = false

[mon]
mon data = {folder}/mon
keyring = {folder}/keyring
mon data avail crit = 0
# A test may pause the only OSD for as long as it likes.
mon osd report timeout = 86400
paxos propose interval = 0.1

[osd]
osd data = {folder}/osd
keyring = {folder}/keyring
osd objectstore = memstore
memstore device bytes = 4G
osd class update on start = false
osd op thread suicide timeout = 86400
osd heartbeat interval = 1
"""


class Ceph:
    """It has the pool POOL, and the user USER with no more than the manual's permissions."""

    def __init__(self, host, address="127.0.0.1"):
        self.host, self.address = host, address
        self.folder = host.scratch / host.unique("ceph")
        self.fsid = str(uuid.uuid4())
        self.port = free_port()
        self.admin_conf = self.folder / "admin.conf"
        self.keyring = self.folder / "user.keyring"
        self.conf = self.client_conf(self.keyring)
        settings = SETTINGS.format(fsid=self.fsid, address=address, port=self.port, folder=self.folder)
        self.admin_conf.write_text(f"{settings}\n[client]\nkeyring = {self.folder}/keyring\n")
        osd_id = uuid.uuid4()
        permissions = " ".join(f"--cap {daemon} '{text}'" for daemon, text in PERMISSIONS.items())
        self.run(f"""
            ceph-authtool -C keyring -g -n mon. --cap mon 'allow *'
            ceph-authtool keyring -g -n client.admin --cap mon 'allow *' --cap osd 'allow *'
            ceph-authtool keyring -g -n osd.0 --cap mon 'profile osd' --cap osd 'allow *'
            ceph-authtool -C {self.keyring} -g -n client.{USER} {permissions}
            ceph-authtool keyring --import-keyring {self.keyring}
            monmaptool --create --fsid {self.fsid} --addv a '[v2:{address}:{self.port}]' monmap
            ceph-mon --mkfs -i a --monmap monmap --keyring keyring""")
        self.monitor = self._spawn("ceph-mon", "a")
        self.run(f"mkdir osd; ceph-osd --mkfs --no-mon-config -i 0 --osd-uuid {osd_id}")
        self.command("osd", "create", osd_id)
        self.osd = self._spawn("ceph-osd", "0")
        self.command("osd", "pool", "create", POOL, 4)
        # It waits until the pool works.
        self.rbd("pool", "init", POOL)

    def _spawn(self, program, name):
        return self.host.spawn([program, "-d", "-c", self.admin_conf, "-i", name])

    def client_conf(self, keyring=None, port=None, **settings):
        """A new ceph.conf, as a gateway has it."""
        self.folder.mkdir(exist_ok=True)
        path = self.folder / self.host.unique("ceph.conf-")
        lines = {"mon_host": f"v2:{self.address}:{port or self.port}", "keyring": keyring or self.keyring}
        path.write_text("".join(["[global]\n", *(f"{k} = {v}\n" for k, v in (lines | settings).items())]))
        return path

    def run(self, script, **options):
        """Runs Ceph's tools as the administrator."""
        preamble = f"cd {self.folder}; export CEPH_CONF={self.admin_conf}\n"
        return self.host.run(preamble + script, name="ceph-tool", **options)

    def command(self, *words):
        return self.run("ceph " + " ".join(map(str, words))).out

    def rbd(self, *words, check=True):
        return self.run("rbd " + " ".join(map(str, words)), check=check)

    def image(self, size=64 * MiB, *flags):
        """Creates an image, and returns it as POOL/NAME."""
        image = f"{POOL}/{self.host.unique('image')}"
        self.rbd("create", image, "--size", f"{size}B", *flags)
        return image

    def store(self, image, conf=None):
        """The value of a LUN's `rbd`."""
        return {"image": image, "conf": conf or self.conf, "user": USER}

    def export(self, image, host):
        """A file in the host's scratch folder, with the bytes that `rbd export` gives."""
        path = host.scratch / host.unique("exported")
        self.rbd("export", image, path)
        return Disk(host, path, path.stat().st_size, 512, True, True)

    def blocklist(self):
        """The addresses of the clients that the OSDs refuse."""
        return set(self.blocklist_ends())

    def blocklist_ends(self):
        entries = json.loads(self.command("osd", "dump", "--format=json"))["blocklist"]
        return {address: datetime.fromisoformat(end) for address, end in entries.items()}

    @contextlib.contextmanager
    def paused(self, process=None):
        """The OSD, or another of the cluster's processes, is stopped meanwhile."""
        process = process or self.osd
        process.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.signal(signal.SIGCONT)

    @contextlib.contextmanager
    def full(self):
        """The OSD must hold some data already."""
        self._set_ratios(nearfull=1e-6, backfillfull=1e-6, full=1e-6)
        try:
            wait_until(self._is_full, "the pool to be full", 60)
            yield
        finally:
            self._set_ratios(full=0.95, backfillfull=0.9, nearfull=0.85)
            wait_until(lambda: not self._is_full(), "the pool to have room", 60)

    def _set_ratios(self, **ratios):
        for name, ratio in ratios.items():
            self.command("osd", f"set-{name}-ratio", f"{ratio:f}")

    def _is_full(self):
        pool, *_ = json.loads(self.command("osd", "dump", "--format=json"))["pools"]
        return "full" in pool["flags_names"].split(",")
