"""Coding episodes under `recovery: snapshot`, on a controller's spot nodes that are taken back."""

import sys
import time
from urllib.parse import urlsplit

import pytest

from lab.base import ENV, HERE, PATIENCE, finish
from lab.episodes import Episodes
from support import until

pytestmark = [pytest.mark.manual, pytest.mark.timeout(3600)]
NAME, NODES, SERVERS, EPISODES = "coders", 3, 6, 12
NOTICE = 120  # The seconds that AWS gives.


@pytest.fixture(scope="module")
def coders(world):
    world.reset()
    resources = {"cpus": 2, "use_spot": True}
    spec = world.spec(NAME, ENV, nodes=NODES, servers_per_node=SERVERS, resources=resources, recovery="snapshot")
    world.run("envfleet", "up", spec, "-y")
    yield world
    world.run("envfleet", "down", NAME)
    assert world.all_terminated()


def ready_nodes(lab):
    time.sleep(1)
    return {node["id"]: node for node in lab.status(NAME)["nodes"] if node["state"] == "ready"}


def start_episodes(lab, folder):
    """Gives the episodes, and the id and the instance of the node that has the most of them."""
    until(lambda: len(ready_nodes(lab)) == NODES, PATIENCE)
    episodes = Episodes(lab, NAME, EPISODES, folder)
    node = max(ready_nodes(lab).values(), key=lambda node: node["busy"])
    (instance,) = (each for each in lab.instances("running") if each["ip"] == urlsplit(node["url"]).hostname)
    return episodes, node["id"], instance


def test_a_node_that_is_terminated_with_no_notice_loses_no_episode(coders, tmp_path):
    episodes, node, instance = start_episodes(coders, tmp_path)
    coders.fault(f"terminate-{instance['id']}")
    until(lambda: instance["id"] in [each["id"] for each in coders.instances("terminated")])
    assert all(each["recoveries"] == 1 for each in episodes.all_outlive(node))


def test_after_a_notice_the_episodes_move_and_the_node_leaves_while_they_are_open(coders, tmp_path):
    episodes, node, instance = start_episodes(coders, tmp_path)
    finish(coders.start("nsenter", "-t", instance["pid"], "-n", sys.executable, HERE / "notice.py"))
    noticed = time.monotonic()
    (log,) = (coders.disk(instance) / "home/ubuntu/envfleet").glob("log.????????")
    until(lambda: "left the fleet" in log.read_text(), NOTICE)
    print(f"{node} left {time.monotonic() - noticed:.1f}s after its notice")
    until(lambda: instance["id"] in [each["id"] for each in coders.instances("terminated")], PATIENCE)
    print(f"its machine was given back after {time.monotonic() - noticed:.1f}s")
    episodes.all_outlive(node)
