"""A node's images, when one version of its environment follows another."""

import asyncio
import contextlib
import json

import pytest

from envfleet import LaunchError, RolloutLost
from envfleet.isolation.machine import Machine
from envfleet.runtimes.image.box_maker import ImageBoxMaker
from envfleet.runtimes.protection import Protection
from envfleet.spec import SHELL_SERVICE, Spec
from envfleet.wire.messages import Reload
from images import bases
from images.stores import layer, text_in
from rig import Rig, ask
from support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.images]


async def test_a_build_outlasts_the_version_that_began_it(stores, registry, front, tmp_path):
    base, store = front.serving(registry.push("lasting", layer(tmp_path, {"large": "x" * 3_000_000}))), stores.new()
    source, spec = stores.source(f"FROM {base}\nCOPY note /", {"note": "built"}), Spec(name="a", env=SHELL_SERVICE)
    (tmp_path / "node/boxes").mkdir(parents=True)
    front.go_on.clear()
    with contextlib.closing(Machine(tmp_path / "node")) as machine:
        maker = ImageBoxMaker(spec, machine, store, Protection(spec, machine, 0, []))
        building = asyncio.ensure_future(maker.image(source))
        await eventually(lambda: "waiting for its base" in store.fetching.get(source.key, ""))
        await maker.close()
        front.go_on.set()
        (image := await building).release()
        assert text_in(image, "note") == "built"
        with pytest.raises(RolloutLost, match="has been stopped"):
            await maker.image(source)
        await store.close()
        assert not list(machine.directory.glob("box-maker-*"))


async def test_a_failed_update_leaves_the_stand_ins_as_they_were(registry, busybox, tmp_path):
    other = registry.push("rejected", bases.busybox(), layer(tmp_path, {"rejected": ""}))
    with Rig(tmp_path / "rig", SHELL_SERVICE, image=busybox) as rig:
        async with rig.connect() as fleet:
            changes = {"images": {"mirrors": {busybox: other}}, "secrets": ["NO_SUCH_SECRET"]}
            rig.spec.write_text(json.dumps(json.loads(rig.spec.read_text()) | changes))
            with pytest.raises(LaunchError, match="NO_SUCH_SECRET"):
                await ask(fleet, Reload(), "n0")
            async with fleet.rollout() as rollout:
                assert (await rollout.exec("test -e /rejected")).exit_code == 1
