"""A local fleet with images, started by a user who is not root."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import envfleet
from images import laptop
from support import ROOT, until, write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]
DOCKERFILE = """
FROM {base}
RUN mkdir -m 700 /kept && echo built >/kept/note && chown -R 1234:1234 /kept
"""


class Laptop:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        self.home.mkdir()
        (folder / "subuid").write_text(laptop.SUBORDINATE)

    def cli(self, *arguments, path="/usr/bin:/bin", check=True):
        as_user = [sys.executable, laptop.__file__, self.folder, "env", f"PATH={path}"]
        command = [*as_user, sys.executable, "-m", "envfleet"]
        variables = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        done = subprocess.run([*command, *arguments], env=variables, input="", capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def write_spec(self, **keys):
        (self.home / "fleet.yaml").write_text(json.dumps({"name": "mine", **keys}))

    def connect(self):
        url = json.loads((self.home / ".envfleet/fleets/mine/fleet.json").read_text())["url"]
        return envfleet.sync.connect(url, secret=(self.home / ".envfleet/fleets/mine/secret").read_text().strip())

    def processes(self):
        """Those of this home, whichever of the user's ids they have."""
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("HOME") == str(self.home)]


@pytest.fixture
def mine(registry):
    folder = Path(tempfile.mkdtemp(prefix="laptop-"))  # Only root may enter pytest's folders.
    folder.chmod(0o755)
    yield (machine := Laptop(folder))
    if machine.processes():
        machine.cli("down", "mine", check=False)
    shutil.rmtree(folder)


def output(rollout, command, **options):
    done = rollout.exec(command, **options)
    assert done.exit_code == 0, done
    return done.stdout


def test_a_user_pulls_builds_and_is_root_in_a_box(mine, busybox):
    write_files(mine.home, {"box/Dockerfile": DOCKERFILE.format(base=busybox)})
    mine.write_spec(image="./box")
    mine.cli("up", "fleet.yaml")
    with mine.connect() as fleet, fleet.rollout() as built, fleet.rollout(image=busybox) as pulled:
        assert output(built, "id -u; cat /kept/note; stat -c %u /kept") == "0\nbuilt\n1234\n"
        assert built.exec("cat /kept/note", user="nobody").exit_code == 1
        assert output(pulled, "mkdir -m 700 /kept; touch /kept/a; chown -R 5 /kept; ls /kept") == "a\n"
    mine.cli("down", "mine")
    until(lambda: not mine.processes())
    assert {path.lstat().st_uid for path in (mine.home / ".envfleet").rglob("*")} == {laptop.UID}


@pytest.mark.manual
def test_a_user_installs_a_package_in_a_box(mine, debian):
    mine.write_spec(image=debian)
    mine.cli("up", "fleet.yaml")
    with mine.connect() as fleet, fleet.rollout() as rollout:
        output(rollout, "apt-get update && apt-get install -y jq && useradd -m ada", timeout=250)
        assert output(rollout, "su ada -c 'echo [1,2] | jq add'") == "3\n"


def test_a_user_with_no_subordinate_ids_is_told_how_to_get_them(mine, busybox):
    (mine.folder / "subuid").write_text("")
    mine.write_spec(image=busybox)
    done = mine.cli("up", "fleet.yaml", check=False)
    assert done.returncode == 1 and "usermod --add-subuids" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.manual
def test_a_user_with_no_newuidmap_is_told_what_to_install(mine, busybox):
    (programs := mine.folder / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "newuidmap":
            (programs / program.name).symlink_to(program)
    mine.write_spec(image=busybox)
    done = mine.cli("up", "fleet.yaml", path=programs, check=False)
    assert done.returncode == 1 and "package uidmap" in done.stderr and "Traceback" not in done.stderr
