"""A build runs again when one of its inputs changes, and only then."""

import asyncio
import os
import subprocess

import pytest

from envfleet import LaunchError
from envfleet.runtimes import opened_files
from envfleet.runtimes.progress import Progress, last_line
from envfleet.wire import messages
from rig import Rig, ask
from support import eventually, write_files


async def test_an_edit_runs_setup_again_only_if_it_read_the_file(source):
    source.edit({"data/words.txt": "old", "helper.py": "N = 1"})
    source.script("cat data/*.txt > made.txt; ln -s ../venv/bin/python python")
    first = await source.build()
    source.comment()
    source.edit({"helper.py": "N = 2"})
    second = await source.build()
    assert source.runs == 1 and second.venv == first.venv and second.fingerprint != first.fingerprint
    for built, number in ((first, b"1\n"), (second, b"2\n")):
        assert (built.folder / "made.txt").read_text() == "old"
        assert subprocess.check_output(["./python", "-c", "import helper; print(helper.N)"], cwd=built.folder) == number

    source.edit({"data/words.txt": "new"})
    assert ((await source.build()).folder / "made.txt").read_text() == "new" and source.runs == 2
    source.edit({"data/words.txt": "old"})
    assert (await source.build()).folder == second.folder and source.runs == 2


@pytest.mark.slow
async def test_what_a_script_learns_without_opening_a_file_is_an_input(source):
    source.edit({"flag": ""})
    source.script('echo "$LEVEL" $(ls extra) $(test -s flag && echo full) > made.txt')

    async def made(level):
        return ((await source.build({"LEVEL": level})).folder / "made.txt").read_text().split()

    assert await made("easy") == ["easy"]
    assert await made("hard") == ["hard"]
    source.edit({"extra": "x"})
    assert await made("hard") == ["hard", "extra"]
    source.edit({"flag": "x"})
    assert await made("hard") == ["hard", "extra", "full"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keep",
    [
        'ln -sfn "$PWD" OUTSIDE/link',
        'ln -sr . "$VIRTUAL_ENV/app"; ln -sfn "$VIRTUAL_ENV/app" OUTSIDE/link',
        "echo ~+ > where.txt; ln -sfn ~+ OUTSIDE/link",
    ],
)
async def test_a_path_that_the_script_kept_never_leads_to_an_old_file(source, tmp_path, keep):
    source.edit({"data.txt": "old"})
    source.script(keep.replace("OUTSIDE", str(tmp_path)))
    await source.build()
    source.comment()
    await source.build()
    assert source.runs == 1
    source.edit({"data.txt": "new"})
    await source.build()
    assert (tmp_path / "link" / "data.txt").read_text() == "new"

    source.edit({"data.txt": "python -m environment"})
    await source.build()
    source.comment()
    await source.build()
    assert (tmp_path / "link" / "environment.py").read_text() == (source.folder / "environment.py").read_text()


@pytest.mark.slow
async def test_updates_of_a_folder_that_is_installed_as_a_package(source, tmp_path):
    project = """
        [build-system]
        requires = ["setuptools"]
        [project]
        name = "mine"
        version = "1"
    """
    source.edit({"pyproject.toml": project, "src/mine/__init__.py": "N = 1"})
    source.script("true")
    look = {"command": "python -c 'import mine; print(mine.N)'"}
    with Rig(tmp_path / "rig", source.folder, servers_per_node=3) as rig:
        async with rig.connect() as fleet, fleet.rollout() as first:
            source.comment()
            await ask(fleet, messages.Reload(), "n0")
            async with fleet.rollout() as second:
                assert source.runs == 1
                source.edit({"src/mine/__init__.py": "N = 2"})
                await ask(fleet, messages.Reload(), "n0")
                async with fleet.rollout() as third:
                    seen = [(await each.call("bash", look)).text.strip() for each in (first, second, third)]
    assert seen == ["1", "1", "2"]


async def test_every_way_to_use_a_file_is_seen(tmp_path, monkeypatch):
    used = {"read", "deep/er/read", "linked", "moved", "removed", "changed", "away/moved"}
    names = used | {"looked_at", "deep/unused"}
    folder = write_files(tmp_path / "folder", dict.fromkeys(names, "x"))
    script = "cat read deep/er/read; ln linked ../x; mv moved away ..; rm removed; chmod +x changed; ls -R; stat look*"
    async with opened_files.OpenedFiles(folder, names) as opened:
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    assert opened.used == used

    monkeypatch.setattr(opened_files.sys, "platform", "darwin")
    async with opened_files.OpenedFiles(folder, names) as opened:
        monkeypatch.undo()
    assert opened.used == names


async def test_all_files_count_when_events_are_lost(tmp_path):
    folder = write_files(tmp_path / "folder", dict.fromkeys("abc", "x"))
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        room = int(limit.read())
    async with opened_files.OpenedFiles(folder, "abc") as opened:
        for name in "ab" * (room // 2 + 1):
            os.close(os.open(folder / name, os.O_RDONLY))
    assert opened.used == set("abc")


async def test_progress_reaches_the_builder_and_whoever_waits_without_secrets(source, tmp_path):
    source.script(f'echo "fetching with $KEY"; until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 3')
    building, waiting = [], []
    first = asyncio.create_task(source.build({"KEY": "hunter2"}, secrets=["KEY"], progress=building.append))
    await eventually(lambda: "setup.sh: fetching with [secret]" in building)
    second = asyncio.create_task(source.build({"KEY": "hunter2"}, secrets=["KEY"], progress=waiting.append))
    await eventually(lambda: waiting)
    second.cancel()
    (tmp_path / "go").touch()
    with pytest.raises(LaunchError, match=r"(?s)code 3.*fetching with \[secret\]"):
        await first
    assert building[:3] == ["Copying the folder", "Making the virtualenv", "setup.sh"]
    assert waiting == ["Waiting for another node's build. setup.sh: fetching with [secret]"]


def test_no_part_of_a_secret_is_shown():
    shown = []
    progress = Progress(shown.append, ["first\nsecond", "x" * 300])
    for output, cut in ((b"a\n10%\r\x1b[1msecond\x1b[0m\rfir", False), (b"cond\n", True), (b"x" * 300 + b"\n", False)):
        progress.say(f"> {last_line(output, cut)}")
    assert shown == ["> [secret]", ">", "> [secret]"]
