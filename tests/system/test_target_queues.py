"""A target with its connections on two reactors. tests/c/engine/target_queues_test.c has the races."""

import pytest
from harness import SOAK, TARGET, MiB, fio, kernel, scaled, scsi
from harness.conformance import Suite
from harness.daemon import Daemon, table
from harness.raw import GOOD, Raw, RawIser
from harness.served import Served
from harness.srp import GUID, Channel, srp_target

# A reactor that never polls sleeps after each command, which shows where a session runs.
ENGINE = table("[engine]", reactors=2, poll="0s")


def switches(daemon):
    """Of each reactor. One that is preempted after an answer may find the next command without a sleep."""
    kinds = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
    return [sum(int(reactor[kind]) for kind in kinds) for reactor in daemon.reactors()]


def busiest_reactor(daemon, work):
    before = switches(daemon)
    work()
    growth = [after - earlier for earlier, after in zip(before, switches(daemon), strict=True)]
    return growth.index(max(growth))


def logged_reactors(daemon, count):
    daemon.wait_log("logged in", count)
    return [int(line.rpartition("on reactor ")[2]) for line in daemon.lines("logged in")]


@pytest.mark.parametrize("scheme", ["iscsi", "iser+tcp", "srp+tcp"])
def test_a_hosts_sessions_run_on_different_reactors_and_share_the_disk(host, scheme):
    target = srp_target(host, scheme, crc=False, queues=2, allow=["*"])
    disk = target.add()
    daemon = Daemon(host, ENGINE, str(target))
    if scheme == "srp+tcp":
        sessions = [Channel(host, target, 1, first=not number) for number in range(2)]
    else:
        initiator = Raw if scheme == "iscsi" else RawIser
        sessions = [initiator(host, target, isid=isid).login() for isid in (1, 2)]
    reactors = logged_reactors(daemon, 2)
    assert sorted(reactors) == [0, 1]
    for number, session in enumerate(sessions):
        data = bytes([number + 1]) * 4096

        def write(session=session, data=data):
            for _ in range(100):
                if scheme == "srp+tcp":
                    session.write(0, data)
                else:
                    assert session.complete(session.write_command(0, len(data), data)).status == GOOD

        assert busiest_reactor(daemon, write) == reactors[number]
        assert disk.read(0, len(data)) == data


def test_a_reload_reaches_every_queue_and_cannot_change_their_number(host):
    target = Served(host, queues=2)
    target.add(size=MiB)
    daemon = Daemon(host, ENGINE, str(target))
    sessions = [Raw(host, target, isid=isid).login() for isid in (1, 2)]

    target.luns[1]["size"] = 2 * MiB
    target.add(2, MiB)
    daemon.reload(ENGINE, str(target))
    for session in sessions:
        assert scsi.is_ready(session) and scsi.is_ready(session, 2)
        assert scsi.capacity(session) == 2 * MiB
        assert session.write(2 * MiB // 512 - 1, b"x" * 512).status == GOOD
        assert session.write(0, b"y" * 512, lun=2).status == GOOD

    target.keys["queues"] = 1
    refused = daemon.reload(ENGINE, str(target), check=False)
    assert refused.status and f"`queues` of {TARGET} cannot change" in refused.log
    assert all(scsi.flush(session).status == GOOD for session in sessions)


def test_libiscsis_cases_with_two_sessions(host):
    """Reservations and multipath use two connections, which land on the two queues."""
    groups = {"ALL.MultipathIO": 4, "ALL.Prout*": 16, "ALL.Reserve6.2Initiators": 1}
    if SOAK:
        groups["ALL"] = 190
    targets = [Served(host, name=f"{TARGET}-{n}", allow=["*"], queues=2) for n in range(len(groups))]
    for target in targets:
        target.add()
    daemon = Daemon(host, ENGINE, *map(str, targets))
    suites = [
        Suite(host, *[target.url()] * (2 if "Multipath" in cases else 1), cases=cases)
        for target, cases in zip(targets, groups, strict=True)
    ]
    for suite, (cases, least) in zip(suites, groups.items(), strict=True):
        outcomes = suite.outcomes()
        print(f"{cases}:", ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items()))
        assert not outcomes["failed"] and len(outcomes["passed"]) >= least, cases
    assert set(logged_reactors(daemon, 2)) == {0, 1}


@pytest.mark.parametrize("fabric", ["rxe", pytest.param("siw", marks=pytest.mark.soak)])
def test_the_kernel_with_two_iser_sessions(guest, fabric):
    guest.rdma(fabric)
    target = Served(guest, "iser", queues=2)
    disk = target.add()
    daemon = Daemon(guest, ENGINE, str(target))
    kernel.OpenIscsi(guest, "iser").login(target.authority, TARGET, settings={"node.session.nr_sessions": 2})
    pattern = "/sys/class/iscsi_session/*/device/target*/*:1/block/*"
    script = f"until (( $(compgen -G '{pattern}' | wc -l) == 2 )); do sleep 0.1; done; compgen -G '{pattern}'"
    devices = [f"/dev/{path.rpartition('/')[2]}" for path in guest.run(script).out.split()]
    size = scaled(2 * MiB, 64 * MiB)
    reactors = {
        busiest_reactor(
            daemon, lambda device=device: fio.verify(guest, device, backing=disk, size=size, depth=4)
        )
        for device in devices
    }
    assert reactors == {0, 1}
    assert len(logged_reactors(daemon, 2)) == 2, "a session did not last"


# The mark also gives the guest two CPUs. With one, the kernel would use only one of its channels.
@pytest.mark.sanitized
def test_the_kernel_with_two_srp_channels(guest):
    guest.rdma("rxe")
    target = srp_target(guest, "srp", queues=2, allow=["*"])
    disk = target.add()
    daemon = Daemon(guest, ENGINE, str(target))
    device = kernel.srp_login(guest, target.authority, GUID, options=",ch_count=2")
    size = scaled(2 * MiB, 64 * MiB)

    def verify_on(cpu):
        fio.verify(guest, device, f"--cpus_allowed={cpu}", backing=disk, size=size, depth=4)

    assert {busiest_reactor(daemon, lambda cpu=cpu: verify_on(cpu)) for cpu in (0, 1)} == {0, 1}
    assert len(logged_reactors(daemon, 2)) == 2, "a channel did not last"
