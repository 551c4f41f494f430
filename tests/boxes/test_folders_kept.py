"""A box's folders pass to the next only if nothing of the first shows in them."""

import pytest

from core.helpers import boxes, require_sandbox, sh, status_is
from envfleet import WorkspaceError
from rig import PROBE, Rig
from support import CACHE, ROOT, until

LOOK = "stat -c %a . /tmp; ls -A; ls /tmp/left; python -c 'import os; print(os.listxattr(\".\"))'"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), PROBE, servers_per_node=1) as rig:
        yield rig


@pytest.mark.parametrize(
    "command",
    [
        "touch left; touch -d 2020-01-01 .",
        "touch /tmp/left",
        "chmod 700 /tmp",
        'python -c \'import os; os.setxattr(".", "user.note", b"x")\'',
    ],
)
async def test_nothing_that_a_rollout_did_to_its_folders_reaches_the_next(rig, command):
    async with rig.connect() as fleet:
        await require_sandbox(fleet)
        async with fleet.rollout() as first:
            new = await sh(first, LOOK)
            await sh(first, command)
        async with fleet.rollout() as second:
            assert await sh(second, LOOK) == new
        await status_is(fleet, busy=0)
    until(lambda: len(boxes(rig)) == 1)


async def test_a_folder_that_a_copy_was_aimed_at_is_not_passed_on(rig):
    async with rig.connect() as fleet:
        await require_sandbox(fleet)
        async with fleet.rollout() as first:
            (folder,) = boxes(rig)
            with pytest.raises(WorkspaceError):
                await first.read("missing")
        async with fleet.rollout():
            assert folder not in boxes(rig)


@pytest.mark.skipif(
    any(folder.is_relative_to("/tmp") for folder in (ROOT, CACHE)), reason="their mount points touch a box's /tmp"
)
async def test_an_untouched_folder_is_passed_on(rig):
    async with rig.connect() as fleet:
        await require_sandbox(fleet)
        if (await fleet.status())["nodes"][0]["sandbox"]["cgroups"] == "none":
            pytest.skip("only a cgroup shows that nothing of a box is left")
        async with fleet.rollout():
            (folder,) = boxes(rig)
        async with fleet.rollout():
            assert boxes(rig) == [folder]
