"""The part of `envfleet check` that is about Harbor tasks."""

import textwrap
from collections import defaultdict
from typing import NamedTuple

from envfleet.cli.text import counted, harmless
from envfleet.client import Fleet
from envfleet.errors import FleetError, SpecError
from envfleet.harbor_tasks.task import SOLUTION_SCRIPT, HarborTask, Unsupported
from envfleet.harbor_tasks.task_set import Choice, TaskFolders
from envfleet.harbor_tasks.variables import withheld
from envfleet.play import harbor
from envfleet.play.batch import Batch
from envfleet.play.oracle import mistakes_in
from envfleet.play.players import Oracle, Script
from envfleet.play.result_file import Job, ResultRow
from envfleet.play.tasks import Task
from envfleet.spec import Spec

_MAX_NAMED = 20


class ToTry(NamedTuple):
    """The tasks to play, and how many others have a mistake that keeps them from being played."""

    tasks: list[Task]
    broken: int = 0


def read(folders: TaskFolders, spec: Spec, chosen: list[Task], oracle: bool) -> ToTry:
    """Read every task, and name those that cannot be played. Only those that are `chosen` count, if any are."""
    found = harbor.survey(folders)
    for refusal in found.refused:
        print(harmless(f"--  {refusal}"))
    playable = found.require_playable()
    print(f"ok  tasks: {len(playable):,} of {len(folders.folders):,} can be played", flush=True)
    _note_unknown_keys(playable)
    _note_surroundings(playable, folders, spec)
    tasks = chosen or harbor.with_digests(harbor.by_name(task.name for task in playable), folders)
    broken = 0 if chosen else sum(not isinstance(refusal, Unsupported) for refusal in found.refused)
    return ToTry(_with_solutions(tasks, folders) if oracle else tasks, broken)


async def play_solutions(fleet: Fleet, to_try: ToTry, at_once: int) -> None:
    """Play each task with its solution and with nothing done, and raise with the names of those that fail."""
    solved: dict[str | int, ResultRow] = {}
    untouched: dict[str | int, ResultRow] = {}
    failed: list[str] = []
    tasks = to_try.tasks

    def judge(rows: dict[str | int, ResultRow], row: ResultRow) -> None:
        rows[name := row["id"]] = row
        if name not in solved or name not in untouched:
            return
        if mistakes := mistakes_in(solved.pop(name), untouched.pop(name)):
            failed.append(str(name))
            print(harmless(f"!!  task {name}:\n" + textwrap.indent("\n".join(mistakes), "      ")), flush=True)
        else:
            print(harmless(f"ok  task {name}: full marks for its solution, and not for doing nothing"), flush=True)

    idle = [task.model_copy(update={"calls": []}) for task in tasks]
    # A few at a time, so that each image is still on the disk for its second rollout.
    for start in range(0, len(tasks), step := 8 * at_once):
        jobs = [Job(task) for task in idle[start : start + step]]
        await Batch(fleet, Oracle(), lambda row: judge(solved, row)).play(jobs, at_once)
        await Batch(fleet, Script(), lambda row: judge(untouched, row)).play(jobs, at_once)
    if failed:
        more = f", and {len(failed) - _MAX_NAMED:,} more" if len(failed) > _MAX_NAMED else ""
        names = ", ".join(sorted(failed)[:_MAX_NAMED]) + more
        raise FleetError(harmless(f"{len(failed):,} of {counted(len(tasks), 'task')} failed: {names}."))
    if to_try.broken:
        raise FleetError(f"{counted(to_try.broken, 'task')} could not be played, for the mistakes named above.")


def _note_unknown_keys(tasks: list[HarborTask]) -> None:
    """A misspelt key can leave a verifier within the model's reach, and nothing else would show that."""
    having: defaultdict[str, list[str]] = defaultdict(list)
    for task in tasks:
        for key in dict.fromkeys(task.settings.unknown_keys()):
            having[key].append(task.name)
    for key, names in sorted(having.items())[:_MAX_NAMED]:
        where = names[0] if len(names) == 1 else f"{len(names):,} tasks, such as {names[0]}"
        print(harmless(f"--  task.toml: the key {key[:100]} is unknown and has no effect, in {where}"))


def _note_surroundings(tasks: list[HarborTask], folders: TaskFolders, spec: Spec) -> None:
    """Say where the spec gives tasks less than Harbor would, which could turn a right answer into a 0."""
    if names := sorted({name for task in tasks for name in withheld(task.settings, folders.available)}):
        print(harmless(f"--  variables: tasks get their defaults for {', '.join(names)}, which `secrets` do not list"))
    if spec.network is False and (online := sum(task.agent.network for task in tasks)):
        print(f"--  network: the spec turns it off, though {counted(online, 'task')} would have it")


def _with_solutions(tasks: list[Task], folders: TaskFolders) -> list[Task]:
    kept = []
    for task in tasks:
        if folders.read(Choice.of(task.task).name).solution is None:
            print(harmless(f"--  task {task.id}: not tried, since it has no solution/{SOLUTION_SCRIPT}"))
        else:
            kept.append(task)
    if not kept:
        raise SpecError("No task has a solution, so --oracle has nothing to check.")
    return kept
