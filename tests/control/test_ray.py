import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from images import bases
from support import ROOT, cli, peer_python

# No route out, since Ray asks cloud metadata addresses who it is. Every process of the cluster ends with the script.
SEALED = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.mark.skipif(importlib.util.find_spec("ray") is not None, reason="Ray is installed")
def test_without_ray_the_extra_is_named(site):
    done = cli("up", site.spec(provider="ray"), check=False)
    assert done.returncode == 1 and "envfleet[ray]" in done.stderr


@pytest.mark.peer
@pytest.mark.timeout(1500)
def test_a_fleet_on_two_ray_nodes(tmp_path):
    run_sealed(tmp_path, "on_ray.py", sys.executable)


@pytest.mark.manual
@pytest.mark.images
@pytest.mark.timeout(1500)
def test_images_on_two_ray_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFLEET_CACHE", str(bases.new_cache(tmp_path / "cache")))
    run_sealed(tmp_path, "images_on_ray.py", bases.busybox())


def run_sealed(tmp_path, script, argument):
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run([*SEALED, "true"]).returncode:
        pytest.skip("needs `ip`, and the right to make namespaces")
    python = peer_python("ray", "ray==2.60.0", with_envfleet=True)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(tmp_path), "ENVFLEET_HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [*SEALED, python, Path(__file__).with_name(script), argument],
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | variables,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
