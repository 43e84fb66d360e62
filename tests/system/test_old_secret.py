"""A target that accepts an old CHAP secret beside the new one, and the recipe "Change a secret"."""

import dataclasses
import datetime
import time
import tomllib

import pytest
from harness import INITIATOR, TARGET, MiB, fio, recipes, wait_until
from harness.daemon import MUTUAL, Chap, Daemon, export
from harness.kernel import OpenIscsi
from harness.raw import Raw
from harness.served import Served

OLD = MUTUAL
NEW = dataclasses.replace(OLD, secret="initiator-secret-2", target_secret="target-secret-33")
BOTH = NEW.config() | {"old": {"secret": OLD.secret, "target_secret": OLD.target_secret}}
WRONG_SECRET, UNAVAILABLE = 0x0201, 0x0301


def secrets_in_use(daemon):
    return [each["secret"] for each in daemon.status()["targets"][0]["initiators"]]


def libiscsi(host, program, place, chap):
    mutual = f"?target_user={chap.target_user}&target_password={chap.target_secret}"
    url = f"iscsi://{chap.user}%{chap.secret}@{place}{mutual}"
    return host.run([program, "-i", INITIATOR, url], check=False)


@pytest.mark.parametrize("where", ["target", "entry"])
def test_libiscsi_gets_the_target_secret_that_goes_with_its_own(host, where):
    keys = {"chap": BOTH} if where == "target" else {"allow": [{"name": INITIATOR, "chap": BOTH}]}
    served = Served(host, **keys)
    served.add(1, MiB)
    daemon = Daemon(host, str(served))
    mixed = dataclasses.replace(NEW, target_secret=OLD.target_secret)
    wrong = dataclasses.replace(OLD, secret="another-secret-0")
    place = f"{served.authority}/{TARGET}/1"
    passed = [libiscsi(host, "iscsi-inq", place, chap).status == 0 for chap in (OLD, NEW, mixed, wrong)]
    assert passed == [True, True, False, False]
    assert len(daemon.lines("logged in to .* with the old secret")) == 1
    assert not daemon.lines("secret-")


def test_discovery_takes_an_old_user_and_secret(host):
    old = Chap("former-user", "former-secret-1")
    served = Served(host, discovery_chap=NEW.config() | {"old": old})
    served.add(1, MiB)
    daemon = Daemon(host, str(served))
    for chap in (NEW, old):
        assert not daemon.lines("old secret")
        listing = host.run(
            ["iscsi-ls", "-i", INITIATOR, f"iscsi://{chap.user}%{chap.secret}@{served.authority}"]
        )
        assert TARGET in listing.out
    assert daemon.wait_log("logged in to discovery .* with the old secret")
    assert Raw(host, served).try_login(None, dataclasses.replace(old, user=NEW.user)) == WRONG_SECRET


def test_the_old_secret_ends_by_itself_and_no_session_with_it(host):
    served = Served(host, chap=OLD)
    served.add(1, MiB)
    daemon = Daemon(host, str(served))
    first = Raw(host, served).login(chap=OLD)
    assert secrets_in_use(daemon) == ["current"]

    def accept_old_for(seconds):
        end = datetime.datetime.fromtimestamp(time.time() + seconds).astimezone()
        served.keys["chap"] = BOTH | {"old": BOTH["old"] | {"until": end.isoformat()}}
        daemon.reload(str(served))

    accept_old_for(3600)
    Raw(host, served, isid=2).login(chap=OLD)
    Raw(host, served, isid=3).login(chap=NEW)
    assert secrets_in_use(daemon) == ["old", "old", "current"]

    accept_old_for(1)
    wait_until(lambda: secrets_in_use(daemon) == ["retired", "retired", "current"], "the secret's end")
    assert Raw(host, served).try_login(chap=OLD) == WRONG_SECRET
    assert daemon.wait_log("the old CHAP secret, whose `until` has passed")
    assert "no longer accepted" in daemon.command("status").out
    first.ping()


def test_a_missing_old_secret_keeps_out_only_those_who_have_it(host):
    served = Served(host, chap=NEW.config() | {"old": {"secret_file": host.scratch / "gone"}})
    served.add(1, MiB)
    daemon = Daemon(host, str(served))
    Raw(host, served).login(chap=NEW)
    assert Raw(host, served, isid=2).try_login(chap=OLD) == UNAVAILABLE
    assert daemon.status()["targets"][0]["last_error"].startswith("closed for the old secret")


class Recipe:
    """A target with two portals and the recipe's first secret. Files lie in a folder that all can see."""

    def __init__(self, machine):
        self.folder = machine.shared
        self.old = self.folder / "hosts-1.secret"
        self.old.touch(0o600)
        self.old.write_text(OLD.secret)
        self.served = Served(machine, "iscsi", "iser+tcp", chap={"user": "hosts", "secret_file": self.old})
        self.served.add()
        self.target = Daemon(machine, str(self.served))
        examples = {
            "/etc/iserd": self.folder,
            "/tmp": self.folder,
            "iqn.2026-01.com.example:store": TARGET,
            "iqn.2026-01.com.example:host1": INITIATOR,
            "192.0.2.1:3260": self.served.authority,
        }
        steps = recipes.blocks("Change a secret", examples)
        self.make, self.table, self.for_iserd, self.for_open_iscsi, self.list, self.drop = steps

    def accept_both(self):
        recipes.run(self.target, self.make)
        self.served.keys |= tomllib.loads(self.table)
        self.target.reload(str(self.served))

    def users_of_old(self):
        return recipes.run(self.target, self.list, check=False).out.count(INITIATOR)

    def remove_old(self):
        del self.served.keys["chap"]["old"]
        self.target.reload(str(self.served))


def test_the_recipe_changes_a_secret_under_load(host):
    recipe = Recipe(host)
    served, target = recipe.served, recipe.target
    own = host.shared / "store.secret"
    host.run(["cp", "-p", recipe.old, own])
    chap = {"user": "hosts", "secret_file": own}
    daemon = Daemon(host, export("data", *map(served.url, served.schemes), chap=chap))

    def both_paths_are_up():
        """For a fence, a session may first log in through the other portal."""
        portals = {each["portal"] for each in target.status()["targets"][0]["initiators"]}
        return len(portals) == 2 and daemon.is_healthy()

    wait_until(both_paths_are_up, "both paths")
    with fio.Load(host, daemon.wait_up("data")) as load:
        recipe.accept_both()
        # A host that has yet to hear of the new secret gets back in.
        recipes.run(target, recipe.drop)
        target.wait_log("logged in .* with the old secret")
        wait_until(both_paths_are_up, "both paths")
        recipes.run(daemon, recipe.for_iserd)
        load.wait_progress()
        assert recipe.users_of_old() == 2

        for left, scheme in ((1, "iscsi"), (0, "iser+tcp")):
            recipes.run(target, recipe.drop.replace("iscsi://", f"{scheme}://"))
            wait_until(both_paths_are_up, "a new login")
            assert recipe.users_of_old() == left
        recipe.remove_old()
        load.wait_progress()
    assert secrets_in_use(target) == ["current"] * 2 and not target.lines("refused")
    assert Raw(host, served).try_login(chap=Chap("hosts", OLD.secret)) == WRONG_SECRET


@pytest.mark.soak
def test_the_recipe_changes_open_iscsis_secret(guest):
    recipe = Recipe(guest)
    target, served = recipe.target, recipe.served
    device = OpenIscsi(guest, "tcp").login(served.authority, TARGET, chap=Chap("hosts", OLD.secret))
    *update, log_in_again = recipe.for_open_iscsi.splitlines()
    with fio.Load(guest, device) as load:
        recipe.accept_both()
        guest.run("\n".join(update))
        # This is why the recipe has it log out.
        recipes.run(target, recipe.drop)
        target.wait_log("logged in .* with the old secret")
        load.wait_progress()
    guest.run(recipe.for_open_iscsi)
    assert "--login" in log_in_again and secrets_in_use(target) == ["current"]
