"""Plays jobs on a fleet, several at once. Each that starts ends in one row, whatever goes wrong with it."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from envfleet import faults
from envfleet.client import Fleet, Rollout
from envfleet.client.admin import resources_of
from envfleet.defaults import SLOT_WAIT
from envfleet.errors import FleetError, RolloutLost, WorkspaceError, to_wire
from envfleet.play.players import Player, Transcript
from envfleet.play.prefetch import Prefetcher
from envfleet.play.result_file import VERSION, Job, ResultRow, Status


@dataclass
class Batch:
    """Jobs in play on one fleet. `finished` gets each one's row as it ends."""

    fleet: Fleet
    player: Player
    finished: Callable[[ResultRow], None]
    collected: Path | None = None  # With None, `collect` is skipped.
    wait: float = SLOT_WAIT
    before_release: Callable[[], Awaitable[None]] | None = None
    _holding: int = 0  # Rollouts that have a slot now.
    _released: int = 0
    _stopped_by: FleetError | None = None

    async def play(self, jobs: list[Job], concurrency: int) -> None:
        """Play the jobs. After a fault that every later job would share, let the open rollouts end, and raise it.

        The jobs that had no slot by then get no row.
        """
        queue, prefetcher = iter(jobs), Prefetcher(self.fleet, jobs, concurrency)

        async def work() -> None:
            while self._stopped_by is None and (job := next(queue, None)):
                prefetcher.starting(job)
                if (row := await self._play(job)) is not None:
                    self.finished(row)

        try:
            async with asyncio.TaskGroup() as group:
                workers = [group.create_task(work()) for _ in range(min(concurrency, len(jobs)))]
                prefetching = group.create_task(prefetcher.run())
                if workers:
                    await asyncio.wait(workers)
                prefetching.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._stopped_by is not None:
            raise self._stopped_by

    async def _play(self, job: Job) -> ResultRow | None:
        """The job's row, or None if the batch stopped before the job had a slot."""
        row = _blank_row(job, self.player.model)
        transcript, rollout = Transcript(), None
        began = granted = time.monotonic()
        try:
            try:
                rollout = await self._open(job)
            finally:
                granted = time.monotonic()
            self._holding += 1
            try:
                await self._play_and_score(rollout, job, transcript, row)
            finally:
                self._holding -= 1
                self._released += 1
                await rollout.close()
        except FleetError as error:
            if faults.of(error).ends_fleet or _found_no_slot(error):
                self._stopped_by = self._stopped_by or error
                if rollout is None:
                    return None
            row.update({"status": _status_of(error), "rewards": None, "error": to_wire(error)})
        if rollout is not None:
            row.update({"rollout": rollout.id, "node": rollout.node, "recovered": rollout.recoveries > 0})
            row.update({"observation": rollout.observation, "logs": list(rollout.logs)})
            row["resources"] = msgspec.to_builtins(resources_of(rollout))
        tools = sum(message.get("running", 0.0) for message in transcript.messages if message["role"] == "tool")
        timings = {"open": granted - began, "model": transcript.model_seconds, "tools": tools, **row["timings"]}
        timings["total"] = time.monotonic() - began
        row["timings"] = {name: round(seconds, 4) for name, seconds in timings.items()}
        row.update(
            {"transcript": transcript.messages, "stop": transcript.stop, "usage": dict(transcript.usage) or None}
        )
        return row

    async def _open(self, job: Job) -> Rollout:
        while True:
            released, began = self._released, time.monotonic()
            try:
                return await self.fleet.rollout(task=job.task.task, wait=self.wait, **job.task.box())
            except FleetError as error:
                # Waiting behind this run's own rollouts is no fault.
                behind_our_own = self._holding > 0 or self._released != released
                if not (_found_no_slot(error) and behind_our_own and self._stopped_by is None):
                    raise
                await asyncio.sleep(1 - (time.monotonic() - began))  # A full queue refuses at once.

    async def _play_and_score(self, rollout: Rollout, job: Job, transcript: Transcript, row: ResultRow) -> None:
        task = job.task
        try:
            for name in task.files:
                await rollout.upload(task.local(name), name)
            row["completion"] = await self.player.play(self.fleet, rollout, task, transcript)
            began = time.monotonic()
            rewards = await rollout.reward(row["completion"], task.ground_truth, extra=task.extra)
            row["timings"]["reward"] = time.monotonic() - began
        except FleetError as error:
            if not isinstance(error, RolloutLost):
                # The files of a rollout that failed are what its author needs to see. The first error stands.
                with contextlib.suppress(Exception):
                    await self._collect(rollout, job, row)
            raise
        await self._collect(rollout, job, row)
        row.update({"status": "ok", "rewards": rewards})
        if self.before_release:
            await self.before_release()

    async def _collect(self, rollout: Rollout, job: Job, row: ResultRow) -> None:
        if self.collected is None or not job.task.collect:
            return
        folder = self.collected / job.folder
        shutil.rmtree(folder, ignore_errors=True)  # What an earlier try at this job left would pass for this one's.
        for name in job.task.collect:
            try:
                await rollout.download(name, folder / name.lstrip("/"))
            except (WorkspaceError, OSError) as error:
                # Usually the model did not write the file, which is for the reward to judge.
                row["uncollected"][name] = str(error)
            else:
                row["collected"][name] = (self.collected.name / job.folder / name.lstrip("/")).as_posix()


def _found_no_slot(error: FleetError) -> bool:
    """Whether the fleet was full. The class does not tell, since a tool or a `setup` may raise a FleetBusy too."""
    return faults.of(error) in (faults.BUSY, faults.NODE_FULL)


def _status_of(error: FleetError) -> Status:
    # A setup that raises is the environment's mistake, and no loss of a server.
    return "lost" if isinstance(error, RolloutLost) and faults.of(error) is not faults.SETUP else "error"


def _blank_row(job: Job, model: str | None) -> ResultRow:
    return {
        "version": VERSION,
        "id": job.task.id,
        "index": job.index,
        "status": "error",
        "rewards": None,
        "error": None,
        "recovered": False,
        "completion": None,
        "stop": None,
        "observation": None,
        "transcript": [],
        "logs": [],
        "collected": {},
        "uncollected": {},
        "rollout": None,
        "node": None,
        "model": model,
        "usage": None,
        "resources": None,
        "task_digest": job.task.digest(),
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "timings": {"reward": 0.0},
    }
