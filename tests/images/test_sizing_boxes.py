"""`plan` measures Harbor tasks by their solutions."""

import json

import pytest

from envfleet.play.sample import measure
from envfleet.specfile import load_spec
from harbor_folders import write_task

pytestmark = [pytest.mark.slow, pytest.mark.images]

MB = 2**20


async def test_a_sample_counts_what_solutions_use_and_what_their_tasks_ask_for(tmp_path, busybox):
    solve = "#!/bin/sh\ndd if=/dev/zero of=/dev/null bs=100M count=2; touch /done\n"
    write_task(tmp_path / "env" / "large", image=busybox, solve=solve, environment="memory_mb = 512\ncpus = 1")
    write_task(tmp_path / "env" / "unsolved", image=busybox, solve=None, environment="memory_mb = 1024")
    (tmp_path / "fleet.yaml").write_text(json.dumps({"name": "sized", "env": "./env"}))
    usage = await measure(load_spec(tmp_path / "fleet.yaml"), None, 2)
    assert (usage.rollouts, usage.asked_cpus, usage.asked_bytes) == (2, 1, 512 * MB)
    assert 100 * MB < usage.memory_bytes < 150 * MB and usage.cpu_seconds > 0
