"""Image boxes on a node that has only what envfleet asks of a pod. tests/lab has real pods."""

import os
import subprocess
import sys

import pytest

from boxes import container
from envfleet.spec import SHELL_SERVICE
from images import bases
from rig import Rig
from support import ROOT, write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]


def in_a_pod(folder):
    """What a command begins with to run in a pod, whose cache is on a volume."""
    variables = [f"PYTHONPATH={ROOT / 'tests'}", f"ENVFLEET_CACHE={bases.new_cache(folder / 'volume')}"]
    return ["env", *variables, sys.executable, container.__file__, folder, "granted"]


async def test_a_pod_builds_an_image_and_runs_it(tmp_path, busybox):
    write_files(tmp_path, {"box/Dockerfile": f"FROM {busybox}\nRUN echo built >/note"})
    rig = Rig(tmp_path, SHELL_SERVICE, image=str(tmp_path / "box"))
    rig.prefix = in_a_pod(tmp_path)
    with rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            assert (await rollout.exec("cat /note")).stdout == "built\n"
            assert (await fleet.status())["nodes"][0]["sandbox"]["cgroups"] == "none"


def test_a_pod_that_lacks_capabilities_says_which(tmp_path, busybox):
    write_files(tmp_path, {"fleet.yaml": f"name: a\nimage: {busybox}"})
    command = ["setpriv", "--bounding-set=-mknod,-setfcap", sys.executable, "-m", "envfleet", "node", tmp_path]
    variables = os.environ | {"ENVFLEET_SECRET": "s" * 40}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "cannot run images: its agent lacks CAP_MKNOD, CAP_SETFCAP," in done.stderr
