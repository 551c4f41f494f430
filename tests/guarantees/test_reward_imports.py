"""The model's files never take the place of a library in a Python that a reward starts."""

import os
import shutil
from pathlib import Path

import pytest

from rig import Rig
from support import write_files

GRADER = Path(__file__).with_name("grader")
SHADOWS = ["signal", "fractions", "msvcrt", "code", "sitecustomize", "pytest", "joblib", "library"]
TRAP = "import os; os._exit(42)"
CHECK = "import fractions, subprocess, solution\nassert solution.ANSWER == 4\n"
WORKER = """
import multiprocessing, os
child = multiprocessing.get_context({method!r}).Process(target=os.getpid)
child.start(), child.join()
result = child.exitcode
"""


@pytest.fixture(scope="module", params=[(1, "auto"), (2, "auto"), pytest.param((1, "none"), marks=pytest.mark.slow)])
def rig(request, tmp_path_factory):
    keys = {"servers_per_node": 2, "rollouts_per_server": request.param[0], "sandbox": request.param[1]}
    with Rig(tmp_path_factory.mktemp("imports"), GRADER, **keys) as rig:
        yield rig


def exit_code_of(command, options=""):
    return f"import subprocess; result = subprocess.call({command!r}, shell=True, cwd=self.workspace, {options})"


async def write_solution(rollout):
    files = {f"{name}.py": TRAP for name in SHADOWS} | {"solution.py": "ANSWER = 4", "check.py": CHECK}
    for name, text in files.items():
        await rollout.write(name, text)


async def assert_results(rollout, cases):
    for code, wanted in cases.items():
        assert await rollout.reward(code, wanted) == {"reward": 1.0}, (code, rollout.logs[-1])


async def test_a_rewards_python_finds_the_solution_and_the_real_libraries(rig):
    cases = {
        WORKER.format(method="spawn"): 0,
        WORKER.format(method="forkserver"): 0,
        exit_code_of("python check.py"): 0,
        exit_code_of("python -m check"): 0,
        exit_code_of("python -c 'import check'"): 0,
        exit_code_of("PYTHONPATH=/nowhere python check.py"): 0,
        exit_code_of("python check.py", "env={'PATH': __import__('os').environ['PATH']}"): 0,
        "result = self.bash('python check.py')": "[no output]",
        exit_code_of("PYTHONPATH=. python -c 'import fractions'"): 42,
        "import os, sys; result = [p for p in sys.path if os.path.exists(os.path.join(p, 'solution.py'))]": [],
    }
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await write_solution(rollout)
        await assert_results(rollout, cases)


async def test_the_models_own_python_is_ordinary_before_and_after_a_reward(rig):
    look = {"command": "env | grep -e ^PYTHON -e ^ENVFLEET; python -c 'import fractions'"}
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await write_solution(rollout)
        for _ in range(2):
            assert (await rollout.call("bash", look)).text == "[exit code 42]"
            await assert_results(rollout, {"result = 1": 1, "result = 2": 2})


async def test_the_user_site_and_tmp_are_the_models_too(rig):
    plant = f"""
        site=$(/usr/bin/python3 -m site --user-site); mkdir -p $site
        echo '{TRAP}' | tee $site/trap.pth > /tmp/fractions.py
        echo 'import fractions' > /tmp/check.py"""
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        if not (await fleet.status())["nodes"][0]["sandbox"]["namespaces"] or not os.path.exists("/usr/bin/python3"):
            pytest.skip("it needs a /tmp of its own, and the system's Python")
        await rollout.call("bash", {"command": plant})
        await assert_results(rollout, {exit_code_of("/usr/bin/python3 /tmp/check.py"): 0})
        assert (await rollout.call("bash", {"command": "/usr/bin/python3 -c 0"})).text == "[exit code 42]"
        await rollout.call("bash", {"command": "rm -r /tmp/.local /tmp/*.py"})


@pytest.mark.peer
@pytest.mark.parametrize("rollouts", [1, 2])
async def test_pytest_and_joblib(tmp_path, rollouts):
    files = {"requirements.txt": "pytest\njoblib", "library.py": "", "own_check.py": "import library, sys"}
    folder = write_files(shutil.copytree(GRADER, tmp_path / "env"), files)
    cases = {
        exit_code_of("python -m pytest -q"): 0,
        "result = '1 passed' in self.bash('python -m pytest -q')": True,
        "import joblib; result = joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in (1, 2))": [1, 2],
        "import within; result = self.bash(f'python {within.__file__[:-9]}own_check.py')": "[no output]",
    }
    with Rig(tmp_path, folder, rollouts_per_server=rollouts) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await write_solution(rollout)
            await rollout.write("test_it.py", "def test_it():\n    import check")
            await assert_results(rollout, cases)
