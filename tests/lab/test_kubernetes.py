"""The real SkyPilot on a real Kubernetes.

A pod takes minutes to end itself. So the first fixture abandons two fleets, and the last test sees them gone.
"""

import concurrent.futures
import json
import re
import time

import pytest

from lab import harbor_example
from lab.base import ENV, PATIENCE, finish
from lab.helpers import (
    SECRET,
    all_scored,
    check_rollouts,
    launch_recipe,
    recipe_flags,
    recipe_url,
    secret_of,
    start_run,
    tools_at_mcp_url,
    wait_for_slots,
    write_tasks,
)
from lab.kube.world import IMAGES
from lab.outside import LOGIN, PASSWORD, Outside
from lab.reach import check_reach
from support import until

pytestmark = [pytest.mark.lab, pytest.mark.timeout(3600)]
IDLE_TIMEOUT = 240
CURL_REFUSED, CURL_TIMED_OUT = 7, 28


def names(items):
    return sorted(item["metadata"]["name"] for item in items)


def balancers(services):
    return [service for service in services if service["spec"]["type"] == "LoadBalancer"]


def serving(kube, name):
    """The nodes that have slots. Asking is not cheap, so it first waits a moment."""
    time.sleep(2)
    return {node["id"] for node in kube.status(name)["nodes"] if node["slots"]}


def may(kube, pod, verb, resource):
    account = f"system:serviceaccount:{pod['metadata']['namespace']}:{pod['spec']['serviceAccountName']}"
    answer = kube.kubectl("auth", "can-i", verb, resource, "--as", account, check=False).stdout.split()[0]
    return {"yes": True, "no": False}[answer]


@pytest.fixture(scope="module")
def abandoned(cluster):
    """The recipe on two pods, and a controller's fleet. Then the launcher is lost, API server and all.

    Gives the recipe's address.
    """
    cluster.reset()
    cluster.set_aside("recipe", "orphan")
    cluster.run("sky", "api", "start")
    spec = cluster.spec("orphan", ENV, idle_timeout=IDLE_TIMEOUT)
    flags = ["--cpus", "0.25", *recipe_flags("recipe", idle_timeout=IDLE_TIMEOUT)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        launching = pool.submit(cluster.run, "envfleet", "up", spec, "-y")
        launch_recipe(cluster, "recipe", "sky/kubernetes.yaml", *flags)
        launching.result()
    url = recipe_url(cluster, "recipe")
    wait_for_slots(cluster, url, 8)
    cluster.lose_launcher()
    assert all(cluster.pods(name) and cluster.services(name) for name in ("recipe", "orphan"))
    return url


def test_the_recipe_serves_from_both_pods_behind_one_service(kube, abandoned):
    url = abandoned
    check_rollouts(kube.train(url, 8, env=SECRET), 8, nodes=2)
    assert len(balancers(kube.services("recipe"))) == 1
    assert "bash" in tools_at_mcp_url(kube, url)


def test_nothing_is_in_reach_of_a_recipes_rollout(kube, abandoned):
    url = abandoned
    check_reach(kube, url, SECRET["ENVFLEET_SECRET"], kube.machines("recipe"))


def test_up_scale_a_deleted_pod_and_down(kube):
    kube.run("envfleet", "up", kube.spec("lasting", ENV, servers_per_node=2, network="host"), "-y")
    kube.run("envfleet", "scale", "lasting", "2", "-y")
    before = until(lambda: len(found := serving(kube, "lasting")) == 2 and found, PATIENCE)
    pods = kube.pods()
    assert len(pods) == 2 and not balancers(kube.services())
    check_reach(kube, "lasting", secret_of(kube, "lasting"), pods)

    assert {pod["spec"]["serviceAccountName"] for pod in pods} == {"envfleet-node"}
    assert may(kube, pods[0], "delete", "pods")  # As autodown must.
    asked = [("get", "secrets"), ("list", "secrets"), ("create", "pods"), ("create", "rolebindings")]
    assert [each for each in asked if may(kube, pods[0], *each)] == []

    kube.kubectl("delete", "pod", names(pods)[0], "--now")
    until(lambda: len(found := serving(kube, "lasting")) == 2 and found != before, PATIENCE)
    assert set(names(pods)) & set(names(kube.pods())) == {names(pods)[1]}
    check_rollouts(kube.train("lasting", 4), 4, nodes=2, network="host")

    kube.run("envfleet", "down", "lasting")
    assert names(kube.pods() + kube.services()) == []


def test_run_needs_no_way_to_the_pods_addresses(kube):
    laptop = kube.from_laptop()
    for launcher, status in ((kube, CURL_REFUSED), (laptop, CURL_TIMED_OUT)):  # At the pods' own gateway.
        assert launcher.run("curl", "-m", "3", "http://10.78.0.1:9", check=False).returncode == status
    running, out = start_run(laptop, kube.spec("afar", ENV), write_tasks(kube, 12))
    finish(running)
    all_scored(out, 12)
    assert names(kube.pods() + kube.services()) == []


def test_under_baseline_a_launch_confines_what_it_can_and_says_what_is_missing(kube):
    with kube.under_baseline():
        done = kube.run("envfleet", "up", kube.spec("modest", ENV), "-y")
        assert "sandbox" in done.stderr and "Pod Security" in done.stderr
        (pod,) = kube.pods()
        assert pod["metadata"]["namespace"] == "baseline"
        assert not kube.status("modest")["nodes"][0]["sandbox"]["namespaces"]
        check_reach(kube, "modest", secret_of(kube, "modest"), [pod])
        kube.run("envfleet", "down", "modest")
    assert names(kube.pods() + kube.services()) == []


@pytest.mark.manual
def test_the_harbor_example_is_solved_on_two_pods_whose_images_pass_through_a_laptop(kube):
    with Outside(kube) as outside:
        spec, tasks = harbor_example.write_spec(kube, outside, "harbor")
        laptop, out = kube.from_laptop(), kube.folder / "harbor.jsonl"
        laptop.run("envfleet", "up", spec, "-y", env={"REGISTRY_AUTH_FILE": str(outside.logins)})
        finish(harbor_example.start_oracle(laptop, outside, "harbor", out))
        assert len(harbor_example.all_solved(out, tasks)) == 2
        assert (outside.fetches_of("dash"), outside.pulls()) == (1, 1)
    shown = [json.dumps(kube.pods()), json.dumps(kube.status("harbor")), kube.run("envfleet", "logs", "harbor").stdout]
    assert not [text for text in shown if LOGIN in text or PASSWORD in text]
    kube.run("envfleet", "down", "harbor")
    assert names(kube.pods() + kube.services()) == []


@pytest.mark.manual
def test_under_baseline_a_fleet_that_needs_images_is_refused_with_no_pod_made(kube):
    spec = kube.spec("boxed", ENV, image="debian")
    with kube.under_baseline():
        done = kube.run("envfleet", "up", spec, "-y", check=False)
        events = kube.kubectl("get", "events", "--field-selector", "reason=Scheduled").stdout
    assert done.returncode == 1 and "Pod Security level `privileged`" in done.stderr, done.stderr
    assert "boxed" not in events and names(kube.pods() + kube.services()) == []


def test_a_bad_image_stops_the_launch_at_its_first_pod(kube):
    spec = kube.spec("blank", ENV, resources=kube.resources | {"image_id": f"docker:{IMAGES}:missing"})
    done = kube.run("envfleet", "up", spec, "-y", check=False)
    assert done.returncode == 1, done.stderr
    assert f"{IMAGES}:missing" in done.stderr and re.search("(?i)ErrImagePull|failed to pull", done.stderr)
    events = json.loads(kube.kubectl("get", "events", "--field-selector", "reason=Scheduled", "-o", "json").stdout)
    assert sum("blank" in event["involvedObject"]["name"] for event in events["items"]) == 1
    assert names(kube.pods() + kube.services()) == []


@pytest.mark.parametrize("name", ["orphan", "recipe"])
def test_an_abandoned_fleet_leaves_no_pod_or_service(kube, abandoned, name):
    until(lambda: time.sleep(2) or not kube.pods(name), PATIENCE)
    until(lambda: time.sleep(2) or not kube.services(name))  # Kubernetes removes what a pod owned after the pod.
