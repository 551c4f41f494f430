import json
import shutil
import sys
import threading

import pytest

import envfleet
from envfleet.bundling import MANIFEST, PAYLOAD, PYTHON
from envfleet.guest.kinds import bundle as guest
from envfleet.runtimes.detect import detect
from fronts.helpers import EXAMPLES, checked, played, run
from rig import Rig
from support import cli, write_files

SCRIPT = {
    "units.py": "def double(n):\n    return 2 * n\n",
    "late/__init__.py": "",
    "late/words.py": "UNIT = 'kg'\n",
    "base.py": """
        import envfleet

        class Judged(envfleet.Environment):
            def reward(self, completion, ground_truth, **extra):
                envfleet.log_env(self.rollout_id, "judged")
                return {"match": float(self.judge(completion))}
    """,
    "make.py": '''
        from __future__ import annotations
        from fractions import Fraction
        from typing import Literal
        import base, envfleet, units

        class Scale(base.Judged):
            def __init__(self, factor, judge):
                self.factor, self.judge = factor, judge

            @envfleet.tool
            def weigh(self, n: int, side: Literal["left", "right"] = "left") -> str:
                """Weigh n."""
                from late import words
                return f"{units.double(n) * self.factor} {words.UNIT}"

        args = {"factor": Fraction(1, 3), "judge": lambda text: text == "yes"}
        print(envfleet.bundle(Scale, args=args, modules=[units, "late"]))
    ''',
}


@pytest.fixture
def plain():
    class Plain(envfleet.Environment):
        def __init__(self, value=None):
            self.value = value

    return Plain


async def test_a_class_from_a_script_runs_after_the_script_is_gone(tmp_path):
    source = write_files(tmp_path / "source", SCRIPT)
    assert run(sys.executable, source / "make.py", cwd=tmp_path) == "Scale\n"
    shutil.rmtree(source)
    with Rig(tmp_path, tmp_path / "Scale", servers_per_node=1) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            [tool] = await fleet.tools()
            assert tool.input_schema["properties"]["side"]["enum"] == ["left", "right"]
            assert (await rollout.call("weigh", {"n": 2})).text == "4/3 kg"
            assert (await rollout.reward("yes", None), rollout.logs) == ({"match": 1.0}, ["judged"])


def test_mistakes_are_named_before_anything_is_written(tmp_path, plain):
    for cls, options, message in [
        (dict, {}, "not a subclass"),
        (plain(), {}, "class itself"),
        (plain, {"args": {"valeu": 1}}, "valeu"),
        (plain, {"args": {"value": threading.Lock()}}, "argument 'value' cannot be pickled"),
        (plain, {"requirements": ["numpy; rm"]}, "numpy>=2"),
        (plain, {"modules": ["no_such_module_here"]}, "no_such_module_here"),
    ]:
        with pytest.raises(envfleet.SpecError, match=message):
            envfleet.bundle(cls, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_only_a_bundle_is_written_over_and_its_other_files_stay(tmp_path, plain):
    with pytest.raises(envfleet.SpecError, match="not a bundle"):
        envfleet.bundle(plain, write_files(tmp_path / "mine", {"requirements.txt": "six"}))
    folder = write_files(envfleet.bundle(plain, tmp_path / "out", requirements=["a"]), {"setup.sh": "true"})
    envfleet.bundle(plain, folder, requirements="b>=1")
    assert (folder / "setup.sh").exists()
    assert [line.split("==")[0] for line in (folder / "requirements.txt").read_text().split()] == [
        "b>=1",
        "cloudpickle",
    ]
    assert detect(folder).python == PYTHON


def edit(folder, **changes):
    (folder / MANIFEST).write_text(json.dumps(json.loads((folder / MANIFEST).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit(folder, format=2), "format 2.*reads format 1"),
        (lambda folder: (folder / MANIFEST).write_text("[]"), "not a bundle's manifest"),
        (lambda folder: (folder / PAYLOAD).unlink(), "lacks"),
        (lambda folder: (folder / PAYLOAD).write_bytes(b"cut"), "not the file"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(tmp_path, plain, damage, message):
    damage(folder := envfleet.bundle(plain, tmp_path))
    with pytest.raises(envfleet.SpecError, match=message):
        detect(folder)


def test_a_bundle_is_not_loaded_by_another_python(tmp_path, plain):
    with pytest.raises(envfleet.SpecError, match=f"Python 3.2, but .* Python {PYTHON}"):
        guest.load(edit(envfleet.bundle(plain, tmp_path), python="3.2"))


@pytest.mark.slow
def test_check_names_a_missing_dependency(tmp_path, plain):
    import pathspec

    said = checked(envfleet.bundle(plain, tmp_path / "env", args={"value": pathspec.PathSpec}))
    assert "needs the module 'pathspec'" in said
    assert "`requirements`" in said


@pytest.mark.slow
def test_check_names_a_python_that_is_not_there(tmp_path, plain, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    assert "made by Python 3.99" in checked(edit(envfleet.bundle(plain, tmp_path / "env"), python="3.99"))


@pytest.mark.slow
def test_the_example(tmp_path):
    example = shutil.copytree(EXAMPLES / "bundle", tmp_path / "example")
    run(sys.executable, example / "make.py")
    cli("check", example / "fleet.yaml")
    assert played(example, tmp_path) == {"right": {"match": 1.0}, "wrong": {"match": 0.0}}
