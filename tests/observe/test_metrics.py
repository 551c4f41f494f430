import json
import time
from unittest.mock import ANY

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

import envfleet
from envfleet.balancer.observe.monitor import Monitor
from envfleet.balancer.router import Router
from envfleet.wire import messages
from observe.notes import report_cost
from rig import Rig, ask
from support import ROOT, eventually

NOISY = ROOT / "tests/observe/noisy"


async def get(rig, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.request("GET", rig.url + path, headers=headers) as response:
        return response.status, await response.text()


async def scrape_until(rig, **wanted):
    """Samples are named like `calls_total` or `calls_total/bash`, with the values of their labels."""

    async def scrape():
        status, text = await get(rig, "/metrics", rig.token("viewer"))
        assert status == 200, text
        found = {
            "/".join([sample.name.removeprefix("envfleet_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
        return found if all(name in found and found[name] == value for name, value in wanted.items()) else None

    return await eventually(scrape)


async def test_metrics_follow_the_fleet_and_outlive_its_nodes(tmp_path):
    with Rig(tmp_path, NOISY, nodes=1, servers_per_node=1) as rig:
        async with rig.connect() as fleet:
            async with fleet.rollout() as rollout:
                await rollout.call("bash", {"command": "sleep 0.1"})
                await rollout.call("read", {"path": "missing"})
                for number in range(3):
                    await rollout.call(f'made "up" {number}', {})
                with pytest.raises(envfleet.RewardError):
                    await rollout.reward("broken", "raise")
                with pytest.raises(envfleet.FleetBusy):
                    await fleet.rollout(wait=0.01)
                await scrape_until(rig, slots=1, busy_slots=1, **{"nodes/ready": 1, "rollouts_ended_total/busy": 1})
            await report_cost(fleet, spent_usd=1.5, hourly_usd=None, budget_usd=20)
            before = await scrape_until(
                rig, busy_slots=0, spent_usd=1.5, **{"rollouts_ended_total/reward": 1, "node_cpus/n0": ANY}
            )

            assert before["rollouts_opened_total"] == before["rewards_total/error"] == 1
            assert (before["calls_total/bash"], before["call_errors_total/bash"]) == (1, 0)
            assert (before["call_errors_total/read"], before["calls_total/other"]) == (1, 3)
            assert not any("made" in name for name in before)
            assert before["call_run_seconds_sum/bash"] >= 0.1 and before["call_queue_seconds_count/bash"] == 1
            assert before["cpu_seconds_total"] > 0 and before["node_memory_bytes/n0"] > 2**20
            assert before["budget_usd"] == 20 and "hourly_usd" not in before

            await ask(fleet, messages.Configure([]))
            after = await scrape_until(rig, slots=0, **{"nodes/ready": 0})
            counters = [name for name in before if "_total" in name or "_bucket" in name]
            assert all(after[name] >= before[name] for name in counters)
            assert not any(name.startswith("node_") for name in after)

        for path in ("/metrics", "/dashboard/data", "/dashboard/record?rollout=a"):
            assert (await get(rig, path))[0] == 401
            assert (await get(rig, path, rig.token("rollout")))[0] in (401, 403)
        assert (await get(rig, "/dashboard"))[0] == 200
        assert (await get(rig, "/dashboard/monitor.py"))[0] == 404


async def test_a_replayed_rollout_is_marked(tmp_path):
    with Rig(tmp_path, NOISY, nodes=2, servers_per_node=1, recovery="replay") as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            await scrape_until(rig, rollouts_opened_total=1, rollouts_recovered_total=0)
            rig.nodes[int(rollout.node[1:])].kill()
            rig.nodes[int(rollout.node[1:])].wait()
            await rollout.call("shout", {"text": "still here"})
            await scrape_until(rig, rollouts_opened_total=2, rollouts_recovered_total=1)

            async def listed():
                rows = json.loads((await get(rig, "/dashboard/data", rig.token("viewer")))[1])["rollouts"]
                return [(row["outcome"], row["recovered"]) for row in rows] == [("node_lost", False), ("open", True)]

            await eventually(listed)


async def test_nodes_are_asked_only_for_a_watcher_and_once_for_many(monkeypatch):
    asked = []

    async def ask_all(request):
        asked.append(request.op)
        return {}

    router = Router("idle", "secret")
    await router.nodes.close()
    monkeypatch.setattr(router.nodes, "ask_all", ask_all)
    monitor = Monitor(router)
    monitor.sample(0)
    assert not asked and len(monitor.samples.since(time.monotonic() - 1000)) == 1

    monkeypatch.setattr("envfleet.balancer.observe.monitor.FRESH_SECONDS", 1000)
    for _ in range(5):
        await monitor.stats_poll.refresh()
    assert asked == ["stats"]
