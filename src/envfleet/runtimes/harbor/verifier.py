"""Runs a Harbor task's tests, in the model's box or in one of their own."""

import contextlib
import os
import posixpath
import tempfile
from pathlib import Path

from envfleet.errors import RewardError, RolloutLost, SpecError, WorkspaceError
from envfleet.harbor_tasks import files
from envfleet.harbor_tasks.task import TEST_SCRIPT, HarborTask, WantedBox
from envfleet.runtimes.box import Command
from envfleet.runtimes.harbor import artifacts, readying, rewards
from envfleet.runtimes.image.box import ImageBox
from envfleet.runtimes.image.files import BoxFiles
from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.image.server import ImageServer
from envfleet.shell import processes
from envfleet.system import tree
from envfleet.system.threads import finish_in_thread

_SHORTEST_SECRET = 8
_TESTS = "/tests"
_LINE = f"({_TESTS}/{TEST_SCRIPT}) > {rewards.FOLDER}/{rewards.TEST_LOG} 2>&1"


async def run_collect_commands(box: ImageBox, task: HarborTask) -> None:
    """Run the commands that save the box's state for the tests. As in Harbor, one that fails changes nothing."""
    for each in task.settings.verifier.collect:
        with contextlib.suppress(SpecError):  # The box has no such user.
            await box.execute(Command(each.command, user=each.user or box.image_user, timeout=each.timeout_sec))


async def move_to_own_box(server: ImageServer, task: HarborTask, own: WantedBox, plan: BoxPlan) -> list[str]:
    """End the model's box, and start the verifier's with the artifacts alone. Gives those that were not there."""
    old, wanted = server.box_in_use, artifacts.with_logs_folder(task.settings.artifacts)
    await finish_in_thread(processes.kill, old.pids)  # So that no file changes while it is read.
    try:
        # A file with no name, since its folder goes with the old box.
        with tempfile.TemporaryFile(dir=old.private_folder()) as packed:
            lacking = await finish_in_thread(artifacts.pack, old.files, wanted, packed)
            new = await server.replace_box(plan)
            await readying.put_files(new, own)
            scratch = new.private_folder()
            await finish_in_thread(artifacts.unpack, packed, wanted, scratch, new.files)
            await finish_in_thread(tree.remove, str(scratch))
    except (OSError, WorkspaceError) as error:
        raise RewardError(f"The artifacts could not be brought to the verifier's box: {error}") from None
    await readying.wait_until_settled(new)
    if task.tests is None:
        await new.execute(Command(["chmod", "+x", f"{_TESTS}/{TEST_SCRIPT}"], user="0"))
    return lacking


async def run_tests(box: ImageBox, task: HarborTask) -> tuple[dict[str, float], str]:
    """The scores that the test script wrote, and the end of its log. Raises `RewardError` if it wrote none."""
    settings, shown = task.settings.verifier, box.private_folder()
    written = Path(f"{shown}{rewards.FOLDER}")
    command = Command(
        _LINE, user=settings.user or box.image_user, env=task.verifier_variables, timeout=settings.timeout_sec
    )
    try:
        await finish_in_thread(_lay_out, box, task, shown)
        async with box.grading(shown, whole=[_TESTS, rewards.FOLDER]):
            try:
                ran = await box.execute(command)
            except SpecError as error:
                raise RewardError(f"The tests could not start. {error.message}", hint=error.hint) from None
        log = await finish_in_thread(rewards.end_of_log, rewards.as_workspace(written), rewards.TEST_LOG)
        log = _without_secrets(log or ran.stderr.strip()[-rewards.MAX_LOG_END :], task)
        try:
            if ran.timed_out:
                raise RewardError(f"The tests ran past their limit of {settings.timeout_sec:g}s.")
            return await finish_in_thread(rewards.scores_in, written), log
        except RewardError as error:
            ending = f"Their log ends:\n{log}" if log else "Their log is empty."
            raise RewardError(f"{error.message} {ending}") from None
    finally:
        await finish_in_thread(tree.remove, str(shown))


def _without_secrets(log: str, task: HarborTask) -> str:
    """The log without the values that the verifier got from the launcher. A short one is a setting, and no key."""
    tables = [(task.settings.verifier.env, task.verifier_variables)]
    tables += [(box.settings.env, box.variables) for box in (task.agent, task.verifier) if box is not None]
    for value, written in ((values[name], written) for table, values in tables for name, written in table.items()):
        if len(value) >= _SHORTEST_SECRET and value not in written:
            # The log is the end of a longer one, so it may begin inside a value.
            endings = (value[start:] for start in range(1, len(value) - _SHORTEST_SECRET // 2))
            log = log.removeprefix(next(filter(log.startswith, endings), "")).replace(value, written)
    return log


def _lay_out(box: ImageBox, task: HarborTask, shown: Path) -> None:
    """Fill the folder that mirrors the box's root with the tests, and with an empty folder for what they write."""
    try:
        (written := Path(f"{shown}{rewards.FOLDER}")).mkdir(parents=True)
        written.chmod(0o777)
        if task.tests is not None:
            files.copy_with_script(task.folder / "tests", task.tests, TEST_SCRIPT, Path(f"{shown}{_TESTS}"))
    except OSError as error:
        raise RolloutLost(f"The node could not copy the task's tests: {error}.", reason="no_workspace") from None
    # A model that has removed these, or put a file in their place, must not escape its score by that.
    for folder in (box.workspace, posixpath.dirname(rewards.FOLDER)):
        with contextlib.suppress(WorkspaceError):
            _make_folder(box.files, folder)


def _make_folder(box: BoxFiles, path: str) -> None:
    """Make a folder and those above it, in place of anything that has one of their names and leads to no folder."""
    with contextlib.suppress(WorkspaceError):
        if box.is_folder(path):
            return
    above, name = posixpath.split(path)
    if not name:
        return
    _make_folder(box, above)
    parts = box.resolve(above)
    with box.open_folder(path, parts) as parent, contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=parent)
    with box.open_folder(path, [*parts, name], create=True):
        pass
