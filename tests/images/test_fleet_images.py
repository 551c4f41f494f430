"""Images across a fleet whose nodes share nothing: fetched once, copied between nodes, and followed by rollouts."""

import asyncio
import contextlib
import itertools
import os

import pytest

from core.helpers import Relay
from envfleet import FleetError, RolloutLost
from envfleet.client import internal
from envfleet.spec import SHELL_SERVICE
from envfleet.wire import messages
from images import bases
from images.separate_nodes import SeparateNodes
from rig import ask
from support import cli, eventually, write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]

NODES, SLOTS = 3, 2
_numbers = itertools.count()


@pytest.fixture(scope="module")
def rig(tmp_path_factory, registry):
    with SeparateNodes(tmp_path_factory.mktemp("rig"), SHELL_SERVICE, nodes=NODES, servers_per_node=SLOTS) as rig:
        yield rig


@pytest.fixture
async def fleet(rig):
    async with rig.connect() as fleet:
        yield fleet


@pytest.fixture
def new_image(registry, tmp_path):
    """Pushes an image with a layer that no node has."""

    def push():
        name = f"new-{next(_numbers)}"
        return registry.push(name, bases.busybox(), write_files(tmp_path / name, {"name": name}))

    return push


class SlowRegistry(Relay):
    """Holds back the registry's answers until it is `opened`."""

    def __init__(self, registry):
        super().__init__(registry.address)
        self.opened, self._address = asyncio.Event(), registry.address

    def slow(self, reference):
        return reference.replace(self._address, self.url.removeprefix("http://"))

    async def _pump(self, reader, writer, outbound):
        await self.opened.wait()
        await super()._pump(reader, writer, outbound)


async def read(fleet, path, **box):
    """The node of a new rollout, and a file of its image."""
    async with fleet.rollout(**box) as rollout:
        return rollout.node, await rollout.read(path)


async def fill(fleet, path, **box):
    """As `read`, with so many rollouts at once that they take every slot."""
    all_open = asyncio.Barrier(NODES * SLOTS)

    async def play():
        async with fleet.rollout(**box) as rollout:
            await all_open.wait()
            return rollout.node, await rollout.read(path)

    return await asyncio.gather(*(play() for _ in range(all_open.parties)))


async def fetching(fleet, key):
    return [node["id"] for node in (await fleet.status())["nodes"] if key in node["fetching"]]


async def test_an_image_is_pulled_once_for_all_nodes(fleet, registry, new_image):
    image = new_image()
    seen = await fill(fleet, "/name", image=image)
    assert len({node for node, _ in seen}) == NODES and len({text for _, text in seen}) == 1
    assert registry.pulls(image) == 1


async def test_rollouts_go_to_the_node_that_has_their_image(fleet, new_image):
    image = new_image()
    async with fleet.rollout(image=image) as first, fleet.rollout(image=image) as second:
        assert first.node == second.node  # Though the others have more free slots.


async def test_a_folder_is_built_once_and_its_base_is_pulled_once(fleet, registry, new_image, tmp_path):
    base = new_image()

    def folder(name):
        dockerfile = f"FROM {base}\nRUN (echo {name}; cat /proc/sys/kernel/random/uuid) > /built\n"
        return write_files(tmp_path / name, {"Dockerfile": dockerfile})

    # The node that builds is drawn by the folder's key, so these are most likely built on several.
    await asyncio.gather(*(read(fleet, "/built", image=folder(f"other-{number}")) for number in range(4)))
    seen = await fill(fleet, "/built", image=folder("shared"))
    assert len({node for node, _ in seen}) == NODES and len({text for _, text in seen}) == 1
    assert registry.pulls(base) == 1


async def test_a_build_whose_base_cannot_be_had_names_it(fleet, registry, tmp_path):
    folder = write_files(tmp_path, {"Dockerfile": f"FROM {registry.address}/no-such-base\n"})
    with pytest.raises(RolloutLost, match="without its base.*no-such-base") as caught:
        await read(fleet, "/", image=folder)
    assert caught.value.reason == "image"


async def test_a_hint_fetches_ahead_of_need(fleet, registry, new_image, tmp_path):
    base, held = new_image(), lambda status: sum(node["images"] for node in status["nodes"])
    before = held(await fleet.status())
    await internal.prepare(fleet, image=write_files(tmp_path / "hinted", {"Dockerfile": f"FROM {base}\nRUN :\n"}))

    async def both_are_held():
        return held(await fleet.status()) == before + 2

    await eventually(both_are_held)
    assert registry.pulls(base) == 1 and (await fleet.status())["busy"] == 0


async def test_a_slow_pull_shows_and_holds_up_nobody_else(rig, fleet, registry, new_image, busybox):
    async with SlowRegistry(registry) as hop:
        image = hop.slow(new_image())
        slow = [asyncio.create_task(read(fleet, "/name", image=image, wait=0.2)) for _ in range(SLOTS)]
        left = asyncio.create_task(read(fleet, "/name", image=image))
        await eventually(lambda: fetching(fleet, image))
        assert len(await fill(fleet, "/etc/passwd", image=busybox)) == NODES * SLOTS
        variables = os.environ | {"ENVFLEET_TOKEN": rig.token("viewer")}
        shown = await asyncio.to_thread(cli, "status", rig.url, env=variables)
        assert image in shown.stdout and f"{SLOTS + 1} waiting" in shown.stdout
        left.cancel()
        hop.opened.set()
        assert all(text.startswith(b"new-") for _, text in await asyncio.gather(*slow))
    assert (await fleet.status())["waiting"] == 0


async def test_a_failed_pull_fails_only_those_that_need_it(rig, fleet, registry, busybox):
    images = [f"{registry.address}/absent:1", busybox] * 4
    results = await asyncio.gather(*(read(fleet, "/etc/passwd", image=each) for each in images), return_exceptions=True)
    assert [getattr(result, "reason", "ok") for result in results] == ["image", "ok"] * 4
    assert "absent" in str(results[0])
    assert any("absent:1 could not be pulled" in rig.log(f"n{number}") for number in range(NODES))


async def test_a_node_gets_an_image_straight_from_another(rig, fleet, registry, new_image):
    image = new_image()
    source, _ = await read(fleet, "/name", image=image)
    target = next(f"n{number}" for number in range(NODES) if f"n{number}" != source)
    layers = await ask(fleet, messages.ListLayers(image), source)
    lacking = (await ask(fleet, messages.FindLacking(layers.digests), target)).digests
    assert layers.digests[-1] in lacking
    with pytest.raises(FleetError):  # Without the layer that it lacks.
        await ask(fleet, messages.CopyImage(image, [], rig.node_urls[int(source[1:])]), target)
    await ask(fleet, messages.CopyImage(image, lacking, rig.node_urls[int(source[1:])]), target)
    assert await ask(fleet, messages.ListLayers(image), target) == layers and registry.pulls(image) == 1


async def test_the_specs_image_reaches_every_node_before_any_rollout(tmp_path, registry, new_image):
    image = new_image()
    with SeparateNodes(tmp_path / "rig", SHELL_SERVICE, nodes=2, image=image) as rig:
        async with rig.connect() as fleet:

            async def all_have_it():
                return all(node["images"] for node in (await fleet.status())["nodes"])

            await eventually(all_have_it)
    assert registry.pulls(image) == 1


class OneFullDisk(SeparateNodes):
    """The first node keeps its images on a disk that has room for none."""

    def prefix_for(self, cache):
        small_disk = 'mkdir "$0" && mount -t tmpfs -o size=64k disk "$0" && exec "$@"'
        mounting = ["unshare", "--mount", "sh", "-c", small_disk, cache / "images-v1"]
        return super().prefix_for(cache) + (mounting if not self.nodes else [])


async def test_rollouts_go_round_a_node_whose_disk_is_full(tmp_path, new_image):
    images = [new_image() for _ in range(3)]
    with OneFullDisk(tmp_path / "rig", SHELL_SERVICE, nodes=2, servers_per_node=1) as rig:
        async with rig.connect() as fleet:
            seen = await asyncio.gather(*(read(fleet, "/name", image=image) for image in images * 2))
            assert {node for node, _ in seen} == {"n1"}
            rig.nodes[1].kill()
            with pytest.raises(RolloutLost, match="disk|space") as caught:
                await read(fleet, "/name", image=new_image())
            assert caught.value.reason == "image"


async def test_another_node_takes_over_from_one_that_is_killed_while_it_pulls(rig, fleet, registry, new_image):
    """This is the last, since it leaves the fleet a node short."""
    async with SlowRegistry(registry) as hop, contextlib.AsyncExitStack() as stack:
        image = hop.slow(new_image())
        stack.callback((playing := asyncio.create_task(read(fleet, "/name", image=image))).cancel)
        [first] = await eventually(lambda: fetching(fleet, image))
        rig.nodes[int(first[1:])].kill()
        hop.opened.set()
        node, text = await playing
    assert node != first and text.startswith(b"new-")
