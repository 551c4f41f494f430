"""examples/harbor, by the command that its docs give."""

import pytest

from support import ROOT, cli
from trainers.tools import read_lines

pytestmark = [pytest.mark.images, pytest.mark.usefixtures("registry")]  # That fixture skips a host with no images.

EXAMPLE = ROOT / "examples" / "harbor"
NAMES = sorted(task.name for task in (EXAMPLE / "tasks").iterdir())


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_solution_scores(tmp_path):
    cli("run", "examples/harbor/fleet.yaml", "--oracle", "--out", tmp_path / "results.jsonl", cwd=ROOT, timeout=880)
    rows = read_lines(tmp_path / "results.jsonl")
    assert {row["id"]: row["rewards"] for row in rows} == {name: {"reward": 1} for name in NAMES}


@pytest.mark.manual
@pytest.mark.timeout(900)
def test_doing_nothing_does_not():
    checked = cli("check", EXAMPLE / "fleet.yaml", "--oracle", timeout=880).stdout
    assert all(f"ok  task {name}:" in checked for name in NAMES)
