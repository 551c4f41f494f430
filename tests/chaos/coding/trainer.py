"""The trainer's side of the coding episodes."""

import asyncio
import contextlib
import time
from collections import Counter

from chaos.coding.checked import CheckedEpisode, WrongResult
from chaos.coding.clients import HttpRollout, McpCalls, McpRollout, PythonRollout
from chaos.coding.episodes import TESTS
from chaos.trainer import HANG_SECONDS
from envfleet import RolloutLost

BOXES = ("forked", "image")
CLIENTS = ("python", "http", "python_second_balancer", "mcp")
EPISODES_PER_TASK = 20


class Trainer:
    """Plays each episode once. One whose rollout is lost has not finished, and is not played again."""

    def __init__(self, deployment, session, image, journal, tally, seed):
        self._deployment, self._session, self._image = deployment, session, image
        self._journal, self._tally, self._seed = journal, tally, seed
        self.mcp_calls = McpCalls()
        self.playing = 0
        self._undisturbed = {}  # Scores, by task and box.
        self._finished, self._recovered, self._lost = Counter(), Counter(), Counter()
        self._recovered_before, self._losses = Counter(), []
        self._entries_compared, self._slowest = 0, 0.0

    def undisturbed_numbers(self, episodes):
        """One episode of each task in each box."""
        return [number for number in range(episodes) if number % EPISODES_PER_TASK < len(BOXES)]

    async def play_undisturbed(self, number):
        """Before any fault, find the scores that this episode's task has to get."""
        task, box, client = self._plan(number)
        episode, scores = await self._play(f"undisturbed{number}", task, box, client)
        assert (scores["passed"], scores["key"], episode.recovered_before) == (TESTS, 1, []), scores
        self._undisturbed[task, box] = scores

    async def play(self, number):
        name, started = f"episode{number}", time.monotonic()
        task, box, client = self._plan(number)
        about = f"{name} ({box}, {client})"
        playing = asyncio.create_task(self._play(name, task, box, client))
        self.playing += 1
        # Not `asyncio.timeout`, which would wait for the rollout to close, and that may hang too.
        await asyncio.wait([playing], timeout=HANG_SECONDS)
        self.playing -= 1
        self._slowest = max(self._slowest, time.monotonic() - started)
        if not playing.done():
            playing.cancel()
            self._tally.fail("hangs", about)
            return
        try:
            episode, scores = playing.result()
        except RolloutLost as error:
            self._lost[error.reason] += 1
            self._losses.append(f"{about}: {error.message}")
        except WrongResult as error:
            self._tally.fail("wrong_results", f"{about}: {error}")
        except Exception as error:
            self._tally.fail("other_errors", f"{about}: {error!r}")
        else:
            self._finished[f"{box}, {client}"] += 1
            self._recovered[f"{box}, {client}"] += bool(episode.recovered_before)
            self._recovered_before.update(episode.recovered_before)
            if scores != self._undisturbed[task, box]:
                self._tally.fail("wrong_rewards", f"{about}: {scores}, not {self._undisturbed[task, box]}")

    def report(self):
        return {
            "finished": self._finished.total(),
            "finished_by_kind": dict(sorted(self._finished.items())),
            "recovered": self._recovered.total(),
            "recovered_by_kind": dict(sorted(self._recovered.items())),
            "recovered_before_step": dict(sorted(self._recovered_before.items())),
            "lost": dict(sorted(self._lost.items())),
            "first_losses": self._losses[:8],
            "entries_compared": self._entries_compared,
            "slowest_episode_seconds": round(self._slowest),
        }

    def _plan(self, number):
        """An episode's task, box and client. Any 8 in a row have each pair of a box and a client."""
        turn, box = divmod(number, len(BOXES))
        return f"{self._seed}/{number // EPISODES_PER_TASK}", BOXES[box], CLIENTS[turn % len(CLIENTS)]

    async def _play(self, name, task, box, client):
        rollout = self._rollout(client)
        await rollout.open(self._image if box == "image" else None)
        episode = CheckedEpisode(name, rollout, box == "image", self._journal)
        try:
            return episode, await episode.play(task)
        finally:
            self._entries_compared += episode.entries_compared
            for difference in episode.differences:
                self._tally.fail("differing_files", difference)
            with contextlib.suppress(RolloutLost):
                await rollout.close()

    def _rollout(self, client):
        if client == "http":
            return HttpRollout(self._session)
        if client == "mcp":
            return McpRollout(self._session, self.mcp_calls)
        balancer = self._deployment.first if client == "python" else self._deployment.second
        return PythonRollout(balancer.fleet)
