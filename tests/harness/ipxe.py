"""A machine under QEMU that boots from iSCSI with iPXE, into boot_sector.s."""

from . import INITIATOR
from .boot_sector import BootedSector

ROM = "/usr/lib/ipxe/qemu/pxe-e1000.rom"
ADDRESS, HOST_ADDRESS = "10.0.7.15", "10.0.7.2"


class Ipxe:
    """Its first card only fetches a script from QEMU.

    The second is on a tap device, so that a target at `HOST_ADDRESS` meets iPXE's own TCP, and not QEMU's.
    """

    def __init__(self, host):
        self.host = host
        self.tap = host.unique("ipxe")
        host.run(f"""ip tuntap add {self.tap} mode tap
            ip addr add {HOST_ADDRESS}/24 dev {self.tap}
            ip link set {self.tap} up""")
        host.cleanup.callback(host.run, ["ip", "link", "delete", self.tap])

    def boot(self, served, lun=1, chap=None):
        """Returns once the LUN's boot sector runs."""
        settings = {"net1/ip": ADDRESS, "net1/netmask": "255.255.255.0", "initiator-iqn": INITIATOR}
        if chap:
            settings |= {"username": chap.user, "password": chap.secret}
            settings |= {"reverse-username": chap.target_user, "reverse-password": chap.target_secret}
        script = self.host.shared / self.host.unique("boot")
        script.write_text(
            "#!ipxe\n"
            + "".join(f"set {name} {value}\n" for name, value in settings.items() if value)
            + "ifclose net0\nifopen net1\n"
            + f"sanboot iscsi:{served.address}::{served.port}:{lun:x}:{served.name}\n"
        )
        with BootedSector.expected(self.host) as self._sector:
            self.host.spawn(
                f"""exec qemu-system-x86_64 -nodefaults -display none -m 64 -machine graphics=off \\
                    -boot strict=on,reboot-timeout=0 -no-reboot \\
                    -serial file:{script}.log -serial unix:{self._sector.path} \\
                    -netdev user,id=boot,restrict=on,tftp={script.parent},bootfile={script.name} \\
                    -netdev tap,id=san,ifname={self.tap},script=no,downscript=no \\
                    -device e1000,netdev=boot,bootindex=0,romfile={ROM} \\
                    -device e1000,netdev=san,romfile=""",
                name="qemu",
            )

    def copy_sector(self):
        return self._sector.copy()
