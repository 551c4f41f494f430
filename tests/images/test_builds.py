"""Images built from Dockerfiles, by the real buildah."""

import asyncio
import os
import time
from dataclasses import replace

import pytest

from envfleet import FleetError, RolloutLost, image_keys
from envfleet.images import builds
from envfleet.images.image import ImageSource
from envfleet.isolation import hierarchy
from envfleet.isolation.cgroups import Caps, Cgroups
from envfleet.isolation.network.access import Access, Rules
from envfleet.isolation.network.networks import Network, Networks
from envfleet.spec import SHELL_SERVICE
from images import bases
from images.stores import IDS, LIMITS, failure_of, file_in, get, layer, layers_on_disk, text_in
from rig import Rig
from support import eventually, write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]


@pytest.fixture
def cgroups():
    made = Cgroups(hierarchy.position(), 4096)
    yield made
    made.close()


async def test_a_box_sees_what_each_layer_added_and_removed(tmp_path, registry):
    lower = layer(tmp_path, {"gone": "", "pulled/old": "", "built/old": "", "uncached": os.urandom(8).hex()})
    upper = layer(tmp_path, {".wh.gone": "", "pulled/.wh..wh..opq": "", "pulled/new": ""})
    base = registry.push("layered", bases.busybox(), lower, upper)
    dockerfile = f"""
        ARG BASE={base}
        FROM $BASE AS first
        ARG WORD=made
        RUN <<END
        echo $WORD $(ls /pulled /gone) >/word
        chown 5:6 /word
        END
        FROM {base}
        COPY --from=first /word /out/
        COPY note /note
        RUN rm -r /built /bin/vi && mkdir /built && touch /built/new
        WORKDIR /out
    """
    folder = write_files(tmp_path / "context", {"Dockerfile": dockerfile, "note": "copied\n"})
    with Rig(tmp_path / "rig", SHELL_SERVICE, image=str(folder)) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            done = await rollout.exec("cat word /note; stat -c %u:%g word /note; ls /built/* /pulled/* /gone /bin/vi")
    assert done.stdout.splitlines() == ["made /pulled: new", "copied", "5:6", "0:0", "/built/new", "/pulled/new"]


async def test_a_build_takes_files_from_other_images(stores, registry, busybox, tmp_path):
    one, two = (registry.push(name, layer(tmp_path, {name: name})) for name in ("one", "two"))
    dockerfile = f"""
        FROM {registry.address}/unused AS unused
        FROM {busybox}
        COPY --from={one} /one /one
        ARG OTHER={two}
        RUN --mount=from=$OTHER,target=/other --mount=type=cache,target=/cache cp /other/two /two
        SHELL ["/bin/sh", "-ec"]
        USER nobody
        RUN grep localhost /etc/hosts >/tmp/localhost
    """
    image = await get(stores.new(), stores.source(dockerfile))
    assert [text_in(image, name) for name in ("one", "two")] == ["one", "two"]
    assert image.user == "nobody" and "127.0.0.1" in text_in(image, "tmp/localhost")


async def test_builds_share_their_base_and_their_steps(stores, registry):
    base = registry.push("common", bases.busybox())
    begun = f"FROM {base}\nRUN cat /proc/sys/kernel/random/uuid >/once\n"
    nodes, source = [stores.new(), stores.new()], stores.source(begun)
    images = await asyncio.gather(*(get(node, source) for node in nodes for _ in range(5)))
    images += await asyncio.gather(*(get(nodes[0], stores.source(f"{begun}RUN touch /{name}")) for name in "ab"))
    assert len({text_in(image, "once") for image in images}) == 1
    assert (len(layers_on_disk(images[0])), registry.pulls("common")) == (4, 1)


async def test_a_failed_build_gives_the_end_of_its_log(stores, registry, busybox):
    store = stores.new()
    said = await failure_of(store, stores.source(f"FROM {busybox}\nRUN seq 5000; echo it broke >&2; exit 7"))
    assert "5000" in said and "it broke" in said and "status 7" in said and len(said) < 2000
    assert "manifest unknown" in await failure_of(store, stores.source(f"FROM {registry.address}/absent"))
    said = await failure_of(store, stores.source(f"FROM {busybox}\nMAKE it"))
    assert "MAKE" in said and f"FROM {busybox}" in said
    assert store.held == {busybox} and not store.fetching


async def test_a_build_is_unprivileged_and_sees_none_of_the_nodes_files(stores, busybox, tmp_path):
    store, secret = stores.new(), tmp_path / "secret"
    secret.write_text("the node's")
    step = "RUN cat /proc/self/uid_map /proc/self/status >/seen && ! unshare -U true && ! mknod /null c 1 3"
    seen = text_in(await get(store, stores.source(f"FROM {busybox}\n{step}")), "seen")
    assert seen.split()[:2] == ["0", str(IDS.first)] and "Seccomp:\t2" in seen
    for step in (
        "COPY link /secret",
        f"COPY ../../../../../../..{secret} /secret",
        "RUN --mount=type=bind,source=link,target=/secret grep node /secret",
        f"RUN --mount=type=bind,source=../../../../../../..{secret},target=/secret grep node /secret",
    ):
        folder = stores.source(f"FROM {busybox}\n{step}").folder
        (folder / "link").symlink_to(secret)
        assert "could not be built" in await failure_of(store, ImageSource(image_keys.of_folder(folder), folder))


async def test_a_build_reaches_only_what_a_rollout_would(stores, registry, front, busybox):
    """As on a rented node, where a service that was there before the fleet is not the environment's."""
    rules = Rules(node_ports=frozenset([front.server_port]), services_since=time.time() + 60)
    store, networks = stores.new(), Networks(Access(rules, lambda port: None))
    try:
        for step in ("ADD http://{}/v2/ /got", "RUN --network=host wget -O /got http://{}/v2/"):
            allowed, refused = (stores.source(f"FROM {busybox}\n{step.format(to.address)}") for to in (front, registry))
            assert text_in(await get(store, allowed, networks=networks), "got") == "{}"
            said = await failure_of(store, refused, networks=networks)
            assert "refused" in said or "reset" in said
    finally:
        await networks.close()


async def test_a_build_that_needs_no_network_asks_no_resolver(stores, busybox):
    asked = []

    class NoWayOut(Access):
        async def destinations(self, protocol, host, port):
            asked.append((host, port))
            return []

    networks = Networks(NoWayOut(Rules(), lambda port: None))
    try:
        await get(stores.new(), stores.source(f"FROM {busybox}\nCOPY Dockerfile /\nRUN true"), networks=networks)
    finally:
        await networks.close()
    assert asked == []


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("head -c 400000000 /dev/zero | sort; true", "200 MB of memory"),
        ("for n in $(seq 90); do sleep 100 & done; wait", "64 processes"),
        ("head -c 30000000 /dev/zero >/large; sleep 100", "20 MB of disk"),
        ("head -c 30000000 /dev/zero >/large", "20 MB of disk"),
        ("--mount=type=bind,target=/folder,rw head -c 50000000 /dev/zero >/folder/large; sleep 100", "20 MB of disk"),
        ("sleep 100", "limit of 2s"),
    ],
)
async def test_a_build_has_a_rollouts_limits(stores, busybox, cgroups, step, cause):
    store, source = stores.new(), stores.source(f"FROM {busybox}\nRUN {step}")
    if cause.endswith("2s"):
        source = replace(source, build_timeout=2)
    base = await get(store, busybox)
    said = await failure_of(store, source, cgroups=cgroups, caps=Caps(200 * 2**20, 64, 1024), disk=20 * 2**20)
    assert cause in said
    await store.close()
    assert len(layers_on_disk(base)) == 1


async def test_a_step_that_lost_a_process_is_not_reused(stores, busybox, cgroups):
    damaged = "RUN cat /proc/sys/kernel/random/uuid >/once; head -c 150000000 /dev/zero | sort | wc -c >/data; echo 0"
    source = stores.source(f"FROM {busybox}\n{damaged}\nRUN true")
    for _ in range(2):
        said = await failure_of(stores.new(), source, cgroups=cgroups, caps=Caps(100 * 2**20, 64, 1024))
        assert "100 MB of memory" in said


async def test_a_step_that_lost_a_connection_is_not_reused(stores, busybox, monkeypatch):
    source, networks = stores.source(f"FROM {busybox}\nRUN touch /made\nRUN true"), Networks(None)
    monkeypatch.setattr(builds, "_POLL_SECONDS", 60)  # So the trouble is seen only when every step has succeeded.
    monkeypatch.setattr(Network, "trouble", property(lambda _: stores.files("storage/overlay/*/diff/made") or None))
    store = stores.new()
    base = await get(store, busybox)
    try:
        with pytest.raises(RolloutLost, match="could not carry its connections") as raised:
            await get(store, source, networks=networks)
    finally:
        await networks.close()
    await store.close()
    assert raised.value.reason == "node_unfit" and len(layers_on_disk(base)) == 1


@pytest.mark.manual
async def test_a_discarded_build_leaves_a_nameless_base_that_is_in_use(stores, registry, tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "_POLL_SECONDS", 60)  # So the image is stored before its size is seen.
    reference, store = registry.push("replaced", bases.busybox(), layer(tmp_path, {"word": "old"})), stores.new()
    in_use = await store.get(ImageSource(reference), LIMITS)
    registry.push("replaced", bases.busybox(), layer(tmp_path, {"word": "new"}))
    await get(stores.new(), reference)
    source = stores.source(f"FROM {reference}\nRUN head -c 3000000 /dev/zero >/large")
    assert "1 MB of disk" in await failure_of(store, source, disk=2**20)
    assert file_in(in_use, "word") is not None
    in_use.release()


async def test_a_build_that_waits_has_no_copy_of_its_folder(stores, registry, front, tmp_path):
    base, store = front.serving(registry.push("awaited", layer(tmp_path, {"large": "x" * 3_000_000}))), stores.new()
    front.go_on.clear()
    source = stores.source(f"FROM {base}\nCOPY note /", {"note": "copied"})
    building = asyncio.ensure_future(get(store, source))
    await eventually(lambda: "waiting for its base" in store.fetching.get(source.key, ""))
    assert not stores.files("jobs/*/context")
    front.go_on.set()
    assert text_in(await building, "note") == "copied"


async def test_a_sent_folder_is_built(stores, tmp_path):
    files = {"deep/note": "sent", ".dockerignore": "ignored", "ignored": ""}
    store, source = stores.new(), stores.source("FROM scratch\nCOPY . /app", files)
    with pytest.raises(FleetError) as raised:
        await get(store, ImageSource(source.key))
    assert raised.value.reason == "unsent"
    (source.folder / "deep/note").chmod(0o600)
    os.chown(source.folder / "deep/note", 1000, 1000)
    assert "has changed" in await failure_of(store, source)

    with open(tmp_path / "tar", "wb") as tar:
        image_keys.pack_folder(source.folder, tar)
    await store.add_folder(key := image_keys.of_folder(source.folder), tmp_path / "tar")
    image = await get(store, ImageSource(key))
    assert text_in(image, "app/deep/note") == "sent" and file_in(image, "app/deep/note").stat().st_uid == 0
    assert file_in(image, "app/ignored") is None


@pytest.mark.manual
async def test_debians_packages_make_a_base_in_which_apt_works(stores, registry):
    reference = f"{registry.address}/debian:bookworm-slim"
    mirrors = {reference: bases.debian_source()}
    steps = "RUN apt-get update && apt-get install -y jq && useradd -m ada && su ada -c 'jq -n 6*7' >/answer"
    image = await get(stores.new(mirrors=mirrors), stores.source(f"FROM {reference}\n{steps}"))
    assert text_in(image, "answer") == "42"
    assert (await get(stores.new(mirrors=mirrors), reference)).layers == image.layers[1:]
