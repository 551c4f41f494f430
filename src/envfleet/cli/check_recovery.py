"""The part of `envfleet check` that tries both kinds of recovery, and says which suits the environment."""

import asyncio
import json
import textwrap
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from envfleet import hosted_layout
from envfleet.cli.text import counted, harmless
from envfleet.client import Fleet, Result, Rollout, internal
from envfleet.client.admin import Admin
from envfleet.errors import FleetError
from envfleet.play.tasks import ScriptedCall, Task
from envfleet.runtimes.detect import detect
from envfleet.runtimes.mcp import config as mcp_config
from envfleet.spec import Spec

# Models run it often, and its output differs each time, as pytest's and `git commit`'s do. With -u it changes nothing.
_TYPICAL_COMMAND = "mktemp -u"
_SHOWN, _SHOWN_BEFORE = 60, 20  # Characters of two results that differ, and of those before the first difference.
_LOOK_EVERY = 0.02
_FOR_ATTRIBUTES = "For an attribute that cannot be saved, give the class `__getstate__` and `__setstate__`."
_FOR_PROCESSES = """\
For a service that setup or an ENTRYPOINT starts, put its command in `snapshot.restart`.
If the environment's files are all of its state, set `snapshot.files_only: true`."""
_HOW_TO_KEEP = "Unless the reward varies by itself, state was left behind. Keep it in attributes or in the workspace."
_WITHOUT_SANDBOX = "This was tried with no sandbox, where a result that shows the workspace's path cannot be saved."
_FOR_MCP = "If the servers keep all of their state in files, set `snapshot.files_only: true`."
_NOTHING_RESTARTS = "With `files_only`, what setup left running is gone after a restore, unless something starts it."
_REPLAY_RISKS = "A model's own calls may not repeat, and replay runs a tool's outside effects again."


class _Verdict(NamedTuple):
    """Whether a kind of recovery would work. `why` is what was seen, and `advice` has lines to go under it."""

    works: bool
    why: str
    advice: str = ""


class _Step(NamedTuple):
    """Setup or a call, in words, and what it gave. `whole` has all that a replay compares, and `text` is to show."""

    what: str
    text: str
    whole: str


@dataclass
class _Play:
    """One play of the task. `obstacle` is the first thing that kept it from being saved."""

    steps: list[_Step] = field(default_factory=list)
    obstacle: str = ""


async def report(fleet: Fleet, spec: Spec, task: Task | None, has_sandbox: bool) -> None:
    """Try the task, or an empty one, and print what is found. No fault of a trial fails the check.

    The fleet must have `recovery: snapshot` and one slot, which is free.
    """
    task = task or Task(id=1)
    try:
        replay, snapshot = await _try_both(fleet, spec, task)
    except FleetError as error:
        print("--  recovery: not tried, since the task could not be played again")
        print(harmless(textwrap.indent(error.message, "      ")))
        return
    if snapshot.works and spec.rollouts_per_server > 1:
        snapshot = _Verdict(False, "rollouts share a server", f"With `rollouts_per_server: 1`, {snapshot.why}.")
    if snapshot.works and spec.snapshot.files_only and not spec.snapshot.restart:
        snapshot = snapshot._replace(advice=_NOTHING_RESTARTS)
    if not has_sandbox:
        snapshot = snapshot._replace(advice=f"{snapshot.advice}\n{_WITHOUT_SANDBOX}".strip())
    for name, verdict in (("replay", replay), ("snapshot", snapshot)):
        line = f"ok  {name}: {verdict.why}" if verdict.works else f"--  {name}: would fail, since {verdict.why}"
        print(harmless("\n".join(filter(None, [line, textwrap.indent(verdict.advice, "      ")]))))
    print(_conclusion(spec.recovery, replay.works, snapshot.works))
    if task.has_own_image:
        print(harmless(f"      Only task {task.id} was tried, and one with another image may differ."))
    if not task.calls:
        print("      No call of a task was tried. For that, pass --tasks, with `calls` in the first task.")


def _conclusion(chosen: str, replay_works: bool, snapshot_works: bool) -> str:
    working = [name for name, works in (("snapshot", snapshot_works), ("replay", replay_works)) if works]
    if chosen in working:
        return f"ok  recovery: the spec's `{chosen}` suits this environment"
    if chosen != "none":
        instead = f"set `recovery: {working[0]}`" if working else "neither kind suits it as it is"
        return f"!!  recovery: the spec's `{chosen}` would lose rollouts when a node dies; {instead}"
    if working:
        return f"--  recovery: the spec has none; for rollouts to outlive a node, set `recovery: {working[0]}`"
    return "--  recovery: the spec has none, and neither kind suits this environment as it is"


async def _try_both(fleet: Fleet, spec: Spec, task: Task) -> tuple[_Verdict, _Verdict]:
    """The verdicts on replay and on snapshots."""
    has_shell = any(
        tool.name == "bash" and "command" in tool.input_schema.get("properties", {}) for tool in await fleet.tools()
    )
    async with fleet.rollout(task.task, **task.box()) as rollout:
        first = await _play(rollout, task, has_shell)
    async with fleet.rollout(task.task, **task.box()) as rollout:
        second = await _play(rollout, task, has_shell)
        calls = len(second.steps) - 1
        tried = f"setup and {counted(calls, 'call')}" if calls else "setup"
        if second.obstacle:
            snapshot = _Verdict(False, second.obstacle, _how_to_save(spec))
        else:
            snapshot = await _try_restoring(fleet, rollout, task, second, tried)
    return _compare(first.steps, second.steps, tried), snapshot


def _how_to_save(spec: Spec) -> str:
    """What can be done in this kind of environment about state that is not saved."""
    hosted = detect(spec.env)
    if hosted is not None and hosted.kind != "bundle":
        return ""
    if mcp_config.find(spec.env):
        return _FOR_MCP
    has_class = hosted is not None or (hosted_layout.has_own_class(spec.env) and not spec.is_shell_service())
    return f"{_FOR_ATTRIBUTES}\n{_FOR_PROCESSES}" if has_class else _FOR_PROCESSES


async def _play(rollout: Rollout, task: Task, has_shell: bool) -> _Play:
    play = _Play()
    async for step in _steps(rollout, task, has_shell):
        play.steps.append(step)
        if not play.obstacle and (obstacle := await internal.snapshot_obstacle(rollout)):
            play.obstacle = f"after {step.what}, {obstacle}"
    return play


async def _steps(rollout: Rollout, task: Task, has_shell: bool) -> AsyncIterator[_Step]:
    observation = _as_json(rollout.observation)
    yield _Step("setup", rollout.observation if isinstance(rollout.observation, str) else observation, observation)
    for name in task.files:
        await rollout.upload(task.local(name), name)
    calls = [(f"call {number} (`{call.tool}`)", call) for number, call in enumerate(task.calls, 1)]
    if has_shell:  # First, since the task's last call may end the episode.
        typical = ScriptedCall(tool="bash", args={"command": _TYPICAL_COMMAND})
        calls.insert(0, (f"a typical command (`{_TYPICAL_COMMAND}`)", typical))
    for what, call in calls:
        result = await rollout.call(call.tool, call.args)
        yield _step_of(what, result)
        if result.done:
            return


def _step_of(what: str, result: Result) -> _Step:
    return _Step(what, result.text, _as_json([result.content, result.is_error, result.done, result.structured]))


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _compare(first: list[_Step], second: list[_Step], tried: str) -> _Verdict:
    """The verdict on replay. It names the first step that differs, and one of the task's own if there is any."""
    differing = [(one, other) for one, other in zip(first, second, strict=False) if one.whole != other.whole]
    if not differing:
        return _Verdict(True, f"{tried} gave the same results twice", _REPLAY_RISKS)
    one, other = min(differing, key=lambda pair: _TYPICAL_COMMAND in pair[0].what)
    before, after = _excerpts(one.text, other.text) if one.text != other.text else _excerpts(one.whole, other.whole)
    return _Verdict(False, f"{one.what} gave {before}, and then {after}")


def _excerpts(one: str, other: str) -> list[str]:
    """Both texts, quoted, around the place where they begin to differ."""
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    start = max(next(differences, min(len(one), len(other))) - _SHOWN_BEFORE, 0)
    end = start + _SHOWN
    return [repr(("..." if start else "") + text[start:end] + ("..." if text[end:] else "")) for text in (one, other)]


async def _try_restoring(fleet: Fleet, origin: Rollout, task: Task, play: _Play, tried: str) -> _Verdict:
    """The verdict on snapshots, for a rollout that is saved. This closes it.

    It holds the only slot, so a twin is restored from the snapshot, and takes that slot once it is free.
    """

    async def scores_of(rollout: Rollout) -> dict[str, float] | None:
        if not task.calls:  # A reward may take minutes, and says little of a rollout in which nothing was done.
            return None
        completion = play.steps[-1].text if task.completion is None else task.completion
        return await rollout.reward(completion, task.ground_truth, task.extra)

    internal.rule_out_replay(origin)
    forking = asyncio.ensure_future(origin.fork())
    try:
        while not forking.done() and not (await Admin(fleet).status()).waiting:
            await asyncio.wait([forking], timeout=_LOOK_EVERY)
        expected = await scores_of(origin)
        await origin.close()
        try:
            async with await forking as twin:
                found = await scores_of(twin)
        except FleetError as error:
            return _Verdict(False, "it was saved, but did not go on in a new box", error.message)
    finally:
        forking.cancel()
    if found != expected:
        why = f"it scored {json.dumps(expected)}, and {json.dumps(found)} when it was restored"
        return _Verdict(False, why, _HOW_TO_KEEP)
    same = "" if found is None else " with the same reward"
    return _Verdict(True, f"it was saved after {tried}, and restored in a new box{same}")
