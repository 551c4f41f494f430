"""The controller's I/O: it watches the fleet, and does the chores that `Steering` sets."""

import asyncio
import contextlib
import logging
import os
import time
from typing import Any

from envfleet.controller import store, teardown
from envfleet.controller.balancer_process import Front
from envfleet.controller.providers.base import Provider
from envfleet.controller.record import PENDING, REACHABLE, FleetRecord, Node
from envfleet.controller.steering import START_LIMIT, Chore, Steering
from envfleet.errors import FleetError, LaunchError, to_wire

TICK = 0.5
LAUNCH_LIMIT = 3600.0
LINGER = 3600.0
TEARDOWN_ROUNDS = 60
_COUNTERS_SAVED_EVERY = 5.0
log = logging.getLogger(__name__)


class Controller:
    def __init__(self, record: FleetRecord, provider: Provider) -> None:
        self._record, self._provider = record, provider
        self._steering = Steering(record, provider, time.time())
        self._front = Front(record, provider.secret)
        self._tasks: dict[tuple[Chore, str], asyncio.Task[None]] = {}
        self._wake, self._dismissed, self._awaited = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._saved: tuple[float, object] = (0.0, None)
        self._logged: set[object] = set(record.warnings)

    def dismiss(self, *, awaited: bool = True) -> None:
        """Take the fleet down. `awaited` says that a `down` command is waiting for this process to end."""
        if awaited:
            self._awaited.set()
        self._dismissed.set()
        if self._record.phase != "ended":
            self._steering.end(None)
        self._wake.set()

    async def run(self) -> None:
        record = self._record
        watcher = asyncio.create_task(self._watch_owner())
        steering = asyncio.create_task(self._steer())
        dismissal = asyncio.create_task(self._dismissed.wait())
        try:
            await asyncio.wait([steering, dismissal], return_when=asyncio.FIRST_COMPLETED)
            steering.cancel()
            await asyncio.wait([steering])
            log.info("%s", record.cause().message)
            await self._tear_down()
            log.info("Every node is gone.")
            if record.url and not self._dismissed.is_set() and self._trainers_need_the_reason():
                record.phase = "ended"
                record.save()
                await self._say_last_word()
                await asyncio.wait([dismissal], timeout=None if record.owner else LINGER)
            await self._front.close()
            await teardown.finish(record)
        finally:
            for task in (watcher, steering, dismissal):
                task.cancel()
            await self._front.close()

    async def _watch_owner(self) -> None:
        while not self._record.orphaned and store.exists(self._record.name):
            await asyncio.sleep(TICK)
        log.info("The fleet's owner, or its record, is gone.")
        self.dismiss(awaited=False)

    async def _steer(self) -> None:
        record = self._record
        while record.phase not in ("ending", "ended"):
            self._wake.clear()
            try:
                await self._tick()
            except Exception as error:
                # A serving fleet is better off with a controller that tries again than with none.
                log.error("%s", error, exc_info=not isinstance(error, FleetError))
                if record.phase == "starting":
                    self._steering.end(error if isinstance(error, FleetError) else LaunchError(repr(error)))
                else:
                    await asyncio.sleep(2)
            eager = record.within(*PENDING) and not self._provider.rents
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK / 8 if eager else TICK):
                    await self._wake.wait()

    async def _tick(self) -> None:
        # Deciding comes first, so that budgets hold while the balancer is down and nodes boot beside it.
        self._take_wish()
        self._decide()
        if self._record.phase != "ending" and (status := await self._front.exchange(self._wanted())):
            self._steering.observe(status, time.time())
            self._decide()

    def _decide(self) -> None:
        self._steering.step(time.time())
        self._provider.spec = self._steering.spec
        self._save()  # Before any chore: a deadline is on disk before a node hears of it.
        if self._record.phase == "ending":
            return
        for chore, node in self._steering.chores():
            if (chore, node.id) not in self._tasks:
                if chore == "launch":
                    self._steering.move(node, "launching")
                self._tasks[chore, node.id] = asyncio.create_task(self._do(chore, node))

    def _take_wish(self) -> None:
        record, wish = self._record, store.read(self._record.folder / "wish.json")
        if not wish or wish["serial"] <= record.wish or not record.live:
            return
        record.wish, record.pinned, record.update_error = wish["serial"], wish["size"], ""
        self._steering.wake_rested()
        if wish["keys"]:
            record.previous = record.previous or (record.revision, record.keys)
            self._steering.revise(wish["serial"], wish["keys"])

    def _wanted(self) -> dict[str, Any]:
        record = self._record
        cost = record.cost(time.time())
        notes = {
            "provider": self._steering.spec.provider,
            "controller": {"pid": os.getpid()},
            "cost": {key: cost[key] for key in ("spent_usd", "hourly_usd", "budget_usd")},
            "launching": [{"id": node.id, "stage": node.stage} for node in record.within("queued", "launching")],
            "shortfall": record.shortfall,
            "warnings": [text for _, text in record.warnings],
        }
        nodes = [{"id": node.id, "url": node.machine.url} for node in record.within(*REACHABLE)]
        return {"nodes": nodes, "notes": notes, "closed": None if record.live else to_wire(record.cause())}

    def _save(self) -> None:
        record = self._record
        stages = [(node.id, node.stage) for node in record.nodes]
        details = [(node.phase, node.revision, node.shift.deadline) for node in record.nodes]
        gist = (stages, details, record.phase, record.url, record.wish, record.previous, record.warnings[-1:])
        if gist != self._saved[1] or time.monotonic() - self._saved[0] > _COUNTERS_SAVED_EVERY:
            record.save()
            self._saved = (time.monotonic(), gist)
            for entry in (*stages, *record.warnings):
                if entry not in self._logged:
                    log.info("%s", ": ".join(part for part in entry if isinstance(part, str)))
            self._logged = {*stages, *record.warnings}

    async def _do(self, chore: Chore, node: Node) -> None:
        watch = self._steering.watches[node.id]
        try:
            match chore:
                case "launch":
                    await self._launch(node)
                case "probe":
                    await self._probe(node)
                case "drain":
                    await self._front.tell(node.id, "drain", {})
                    watch.told_to_drain = True
                case "extend":
                    deadline = node.shift.deadline
                    await self._front.tell(node.id, "extend", {"deadline": deadline})
                    watch.deadline = deadline
                case "reload":
                    await self._reload(node)
                case "remove":
                    await self._cancel([task for key, task in self._tasks.items() if key[1] == node.id])
                    await teardown.remove(self._provider, node)
                    self._record.retire(node, time.time())
                    del self._steering.watches[node.id]
                    log.info("%s: gone", node.id)
            self._wake.set()
        except Exception as error:
            log.warning("%s: %s failed, and will be tried again: %r", node.id, chore, error)
            await asyncio.sleep(max(1.0, self._provider.boot / 10))
        finally:
            del self._tasks[chore, node.id]

    async def _launch(self, node: Node) -> None:
        def report(stage: str) -> None:
            if node.phase == "launching":
                node.stage = stage
            offer = node.machine.offer
            node.shift.hourly_usd, node.shift.spot = offer.hourly_usd, offer.spot
            self._record.save()

        node.shift.started, node.revision = time.time(), self._record.revision
        deadline = self._steering.watches[node.id].deadline = node.shift.deadline
        try:
            report("launching")  # On record before it exists.
            async with asyncio.timeout(LAUNCH_LIMIT):
                await self._provider.launch(node.machine, deadline, report)
            report("starting")
        except Exception as error:
            cause = error if isinstance(error, FleetError) else LaunchError(repr(error))
            text = f'Node {node.id} failed at the stage "{node.stage}". {cause.message}'
            log.warning("%s", text, exc_info=cause is not error)
            if cause is error and node.phase == "launching":
                node.phase = "starting"  # The provider gave up by itself, so no request of its is still on the way.
            self._steering.lose(node, LaunchError(text, hint=cause.hint, reason=cause.reason), time.time())
        else:
            if node.phase == "launching":
                self._steering.move(node, "starting")

    async def _probe(self, node: Node) -> None:
        async with asyncio.timeout(240):
            why = await self._provider.failure(node.machine)
        if why is None or not (self._provider.grows or self._record.phase == "starting"):
            await asyncio.sleep(self._provider.boot / 8)
            return
        what = f'failed at the stage "{node.stage}"' if node.phase == "starting" else "was lost"
        if node.phase != "draining":
            log.warning("Node %s %s. %s", node.id, what, why)
        self._steering.lose(node, LaunchError(f"Node {node.id} {what}. {why}"), time.time())

    async def _reload(self, node: Node) -> None:
        revision = self._record.revision
        node.stage = "updating"
        try:
            async with asyncio.timeout(START_LIMIT):
                await self._provider.update(node.machine)
                await self._front.tell(node.id, "reload", {}, START_LIMIT)
        except Exception as error:
            if node.phase == "serving" and revision == self._record.revision:
                cause = error if isinstance(error, FleetError) else LaunchError(repr(error))
                self._steering.reload_failed(node, cause, time.time())
        else:
            node.revision = revision
        finally:
            node.stage = node.phase

    async def _cancel(self, tasks: list[asyncio.Task[None]]) -> None:
        others = [task for task in tasks if task is not asyncio.current_task()]
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others, timeout=120)

    async def _tear_down(self) -> None:
        self._record.phase = "ending"
        with contextlib.suppress(OSError):
            self._record.save()
        await asyncio.gather(self._say_last_word(), self._cancel(list(self._tasks.values())))
        for rounds_left in reversed(range(TEARDOWN_ROUNDS)):
            try:
                return await teardown.remove_all(self._record, self._provider)
            except LaunchError as error:
                log.error("%s", error.message)
                # `down` is waiting to try for itself, and to tell someone. Otherwise nobody knows but us.
                if not rounds_left or self._awaited.is_set():
                    raise
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._awaited.wait(), self._provider.boot / 2)

    async def _say_last_word(self) -> None:
        """Wakes the waiters with the reason, and reads the counters for the ledger while the nodes still answer."""
        if self._record.url and self._record.balancer and self._record.balancer.alive():
            with contextlib.suppress(TimeoutError, FleetError, OSError):
                async with asyncio.timeout(5):
                    if status := await self._front.exchange(self._wanted()):
                        self._steering.observe(status, time.time())

    def _trainers_need_the_reason(self) -> bool:
        """A trainer between two batches should hear that the budget ran out, not that nothing is listening."""
        return self._record.owner is not None or self._record.cause().reason in ("budget", "lifetime")
