"""Folders to and from a workspace, and the node's cache, on real processes."""

import asyncio
import os
import stat
from pathlib import Path

import aiohttp
import pytest

from core.helpers import Relay, python, sh
from envfleet import LimitExceeded, RolloutLost, Unauthorized, WorkspaceError
from envfleet.client import sources, transfer
from envfleet.client.connection import Connection
from envfleet.wire import messages, packing, streams
from envfleet.wire.endpoint import Endpoint
from rig import PROBE, Rig, ask
from small_disk import small_disk
from support import eventually

MB = 2**20


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), PROBE, recovery="replay", limits={"workspace": "100MB"}) as rig:
        yield rig


@pytest.fixture
async def rollout(rig):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        yield rollout


def make(top, files=(), links=()):
    top.mkdir(parents=True, exist_ok=True)
    for name, content in dict(files).items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)
    for name, target in dict(links).items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).symlink_to(target)
    return top


def held(top):
    """By path, each file's bytes and each link's text."""
    paths = [Path(folder, name) for folder, folders, files in os.walk(top) for name in folders + files]
    return {
        str(path.relative_to(top)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def modes(top):
    return {str(path.relative_to(top)): stat.filemode(path.lstat().st_mode) for path in [top, *top.rglob("*")]}


def drafts(rig):
    return list(rig.folder.glob("n0/envfleet-work/drafts/*"))


async def test_links_modes_and_empty_folders_survive_both_ways(rollout, tmp_path):
    files = {"lib/a": b"a", "run": b"", "key": b"k", "fixed/b": os.urandom(3 * MB), os.fsdecode(b"caf\xe9"): b"c"}
    links = {"to_file": "lib/a", "to_folder": "lib", "dangling": "build/out", "lib/up": "../run", "loop": "loop"}
    home = make(tmp_path / "home", files, links)
    (home / "empty").mkdir()
    os.link(home / "lib/a", home / "same")
    for name, mode in {"run": 0o775, "key": 0o600, "fixed/b": 0o444, "fixed": 0o555, "empty": 0o710}.items():
        (home / name).chmod(mode)
    for _ in range(2):  # The second is from the cache, and merges into the first.
        await rollout.upload(home, "repo")
        await rollout.download("repo", tmp_path / "back")
        assert held(tmp_path / "back") == held(home) and modes(tmp_path / "back") == modes(home)
        assert (tmp_path / "back/same").samefile(tmp_path / "back/lib/a")
    assert await sh(rollout, "find repo ! -user $(id -u); cd repo; echo b >> same; cat to_file to_folder/a") == "ab\nab"


async def test_special_bits_are_dropped_and_a_pipe_is_refused(rollout, tmp_path):
    (make(tmp_path / "home", {"tool": b""}) / "tool").chmod(0o6755)
    await rollout.upload(tmp_path / "home")
    assert await sh(rollout, "stat -c %a home/tool; chmod 6755 home/tool; chmod 3755 home") == "755"
    await rollout.download("home", tmp_path / "back")
    assert modes(tmp_path / "back") == {".": "drwxr-xr-x", "tool": "-rwxr-xr-x"}
    os.mkfifo(tmp_path / "home/pipe")
    with pytest.raises(WorkspaceError, match="pipe is not a file or a folder"):
        await rollout.upload(tmp_path / "home")


async def test_an_uploaded_link_that_leads_outside_is_followed(rollout, tmp_path):
    store = make(tmp_path / "store", {"data": b"d"}, {"alias": "data", "again": tmp_path / "home"})
    links = {"file": "../store/data", "folder": store, "via": "file", "lost": "/no/such/file"}
    links |= {"sub/absolute": tmp_path / "home/own", "sub/round": "../../home/own"}
    await rollout.upload(make(tmp_path / "home", {"own": b"o"}, links), ".")
    found = await sh(rollout, "find . ! -type d -printf '%P %y %l\n' | sort")
    assert [line.split() for line in found.splitlines()] == [
        ["file", "f"],
        ["folder/alias", "l", "data"],
        ["folder/data", "f"],
        ["lost", "l", "/no/such/file"],
        ["own", "f"],
        ["sub/absolute", "l", "../own"],
        ["sub/round", "l", "../own"],
        ["via", "l", "file"],
    ]
    assert await sh(rollout, "cat via folder/alias") == "dd"


async def test_no_downloaded_link_leads_outside(rollout, tmp_path):
    private = make(tmp_path / "private", {"key": b"the trainer's"})
    script = f"""echo n > near; mkdir -p out/a/b; cd out; echo f > file; mkfifo pipe
        ln -s {private}/key absolute; ln -s ../../private/key relative; ln -s .. parent; ln -s ../near near
        ln -s ../.. a/b/top; ln -s a/b/top/../private/key hidden; ln -s $PWD/file a/whole; ln -s a/../file detour
        ln -s mine/key through; mkdir theirs; echo t > theirs/key"""
    await sh(rollout, script)
    target = make(tmp_path / "target", links={"mine": private, "theirs": private})
    await rollout.download("out", target)
    assert held(target) == {
        "file": b"f\n",
        "near": b"n\n",
        "a/b/top": "../..",
        "a/whole": "../file",
        "detour": "file",
        "mine": str(private),
        "theirs/key": b"t\n",
    }
    assert held(private) == {"key": b"the trainer's"}


async def test_an_upload_merges_and_writes_nothing_outside(rollout, tmp_path):
    outside = make(tmp_path / "outside", {"file": b"safe"})
    await sh(rollout, f"mkdir sub real; echo 1 > sub/old; echo 1 > sub/both; ln -s real via; ln -s {outside}/file link")
    await rollout.upload(make(tmp_path / "one", {"sub/both": b"2", "sub/new": b"3", "via/x": b"4", "link": b"5"}), "")
    assert await sh(rollout, "cat sub/old sub/both sub/new real/x link") == "1\n2345"
    await sh(rollout, f"ln -s {outside} exit")
    for name, text in {
        "exit/file": "leads outside",
        "sub": "sub' in the workspace: Is a dir",
        "link/x": "Not a",
    }.items():
        with pytest.raises(WorkspaceError, match=text):
            await rollout.upload(make(tmp_path / text, {name: b"6"}), ".")
    assert held(outside) == {"file": b"safe"}


async def test_a_folder_swapped_for_a_link_during_copies_leads_nowhere(rollout, tmp_path):
    outside = make(tmp_path / "outside", {"file": b"secret"})
    home = make(tmp_path / "home", {"sub/file": b"sent", "sub/deep/file": b"sent"})
    await rollout.upload(home)
    swap = f"""
import ctypes, os, threading
os.symlink({str(outside)!r}, "spare")
def swap(exchange=ctypes.CDLL(None).renameat2, here=os.open(".", os.O_RDONLY)):
    while not exchange(here, b"home/sub", here, b"spare", 2):
        pass
threading.Thread(target=swap, daemon=True).start()
"""
    await python(rollout, swap)
    await eventually(lambda: swapped(rollout))
    copies = [rollout.upload(home) for _ in range(20)] + [
        rollout.download("home", tmp_path / f"{n}") for n in range(20)
    ]
    outcomes = await asyncio.gather(*copies, return_exceptions=True)
    assert all(outcome is None or isinstance(outcome, WorkspaceError) for outcome in outcomes), outcomes
    assert held(outside) == {"file": b"secret"}
    assert {content for number in range(20) for content in held(tmp_path / f"{number}").values()} <= {b"sent"}


async def swapped(rollout):
    return await sh(rollout, "test -L home/sub && echo yes") == "yes"


@pytest.mark.parametrize("size", [None, 2 * MB, 34 * MB], ids=["folder", "file", "file that is cached later"])
async def test_content_is_sent_once_for_many_rollouts_and_clients(rig, tmp_path, size):
    content = os.urandom(size or 2 * MB)
    copies = [make(tmp_path / name, {"data": content}) / ("data" if size else "") for name in ("one", "two")]
    path = "given" if size else "given/data"
    async with Relay(rig.url) as relay, rig.connect(relay.url) as one, rig.connect(relay.url) as two:  # noqa: SIM117
        async with one.rollout() as first, one.rollout() as second, two.rollout() as third:
            pairs = [(first, copies[0]), (second, copies[0]), (third, copies[1])]
            await asyncio.gather(*(each.upload(local, "given") for each, local in pairs))
            assert len(content) < relay.sent < 1.5 * len(content)
            await first.write(path, "changed")
            assert await second.read(path) == await third.read(path) == content


@pytest.mark.parametrize("name", ["", "data"], ids=["folder", "file"])
async def test_an_edit_that_keeps_size_and_time_is_sent(rollout, tmp_path, name):
    data = make(tmp_path / "home", {"data": os.urandom(MB)}) / "data"
    before = data.stat()
    await rollout.upload(tmp_path / "home" / name, name)
    with open(data, "r+b") as file:
        file.seek(MB // 2)
        file.write(b"an edit")
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    await rollout.upload(tmp_path / "home" / name, name)
    assert await rollout.read("data") == data.read_bytes()


async def kill_server(fleet, rollout):
    with pytest.raises(RolloutLost):
        await ask(fleet, messages.Call("die", {}), (await ask(fleet, messages.FindRecord(rollout.id))).id)


async def test_a_merge_that_stopped_part_of_the_way_is_not_replayed(rig, tmp_path):
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await sh(rollout, "ln -s /elsewhere exit")
        with pytest.raises(WorkspaceError, match="leads outside"):
            await rollout.upload(make(tmp_path / "home", {"first": b"1", "exit/file": b"2", "last": b"3"}), ".")
        await kill_server(fleet, rollout)
        with pytest.raises(RolloutLost) as caught:
            await sh(rollout, "ls")
        assert caught.value.reason == "not_replayable"


async def test_replay_sends_a_folder_again_unless_it_has_changed(rig, tmp_path):
    home = make(tmp_path / "home", {"file": b"before"}, {"link": "file"})
    async with rig.connect() as fleet, fleet.rollout() as rollout:
        await rollout.upload(home)
        await kill_server(fleet, rollout)
        assert await rollout.read("home/link") == b"before" and rollout.recoveries == 1
        (home / "file").write_bytes(b"behind")
        await kill_server(fleet, rollout)
        with pytest.raises(RolloutLost, match="home has changed"):
            await rollout.read("home/link")


async def test_a_rollouts_token_cannot_use_the_cache(rig, rollout, tmp_path):
    source = sources.survey(content := os.urandom(MB))
    key, token = streams.cache_key(source.outline, source.digest()), rig.token("rollout", rollout.id)
    await rollout.write("cached", content)
    connection = await Connection.to(Endpoint(rig.url, token=token))
    try:
        with pytest.raises(Unauthorized):
            await connection.request(messages.Place("copy", key, MB, False), rollout.id)
        url, options = f"{rig.url}/v1/rollouts/{rollout.id}/files/x", connection.endpoint.options
        async with connection.http.put(url, data=b"x", **options({streams.CACHE_HEADER: key})) as response:
            assert response.status == 403
    finally:
        await connection.close()


@pytest.mark.parametrize("kind", [streams.FILE, streams.FOLDER])
async def test_a_broken_or_damaged_upload_leaves_nothing(rig, rollout, tmp_path, kind):
    async def unfinished():
        yield stream[:-100]
        await asyncio.Future()

    source = sources.survey(make(tmp_path / "home", {"first": b"1", "second": os.urandom(MB)}))
    stream = b"".join([packing.START, *source.chunks(), bytes.fromhex(source.digest())])
    url = f"{rig.url}/v1/rollouts/{rollout.id}/files/target"
    headers = {"Authorization": f"Bearer {rig.token()}", streams.STREAM_HEADER: kind}
    async with aiohttp.ClientSession(headers=headers) as http:
        async with http.put(url, data=stream[:-100] + bytes(10) + stream[-90:]) as response:
            assert (await response.json())["error"]["reason"] == "checksum"
        await eventually(lambda: not drafts(rig))
        sending = asyncio.ensure_future(http.put(url, data=unfinished()))
        await eventually(lambda: drafts(rig))
        sending.cancel()
    await eventually(lambda: not drafts(rig))
    assert await sh(rollout, "ls -A") == ""


async def test_a_cut_connection_is_tried_again(rig, tmp_path):
    home = make(tmp_path / "home", {str(number): os.urandom(MB) for number in range(20)})
    async with Relay(rig.url) as relay, rig.connect(relay.url) as fleet, fleet.rollout() as rollout:
        upload = asyncio.create_task(rollout.upload(home))
        while relay.sent < MB and not upload.done():
            await asyncio.sleep(0)
        relay.cut()
        await upload
        download = asyncio.create_task(rollout.download("home", tmp_path / "back"))
        while not list(tmp_path.glob(".envfleet-*")) and not download.done():
            await asyncio.sleep(0)
        assert not (tmp_path / "back").exists()
        relay.cut()
        await download
    assert held(tmp_path / "back") == held(home) and not list(tmp_path.glob(".envfleet-*"))


@pytest.mark.parametrize("name", ["", "data"], ids=["folder", "file"])
async def test_content_that_cannot_be_read_is_named_at_once(rollout, tmp_path, monkeypatch, name):
    def survey_and_remove(content):
        source = sources.survey(content)
        (tmp_path / "home/data").unlink()
        return source

    make(tmp_path / "home", {"data": os.urandom(MB)})
    monkeypatch.setattr(transfer, "survey", survey_and_remove)
    with pytest.raises(WorkspaceError, match=r"^/.*home/data: No such file"):
        await rollout.upload(tmp_path / "home" / name)
    assert await sh(rollout, "ls -A") == ""


async def test_a_folder_past_a_limit_is_refused_and_the_rollout_goes_on(rollout, tmp_path):
    for name in ("a", "b"):
        os.truncate(make(tmp_path / "large", {name: b""}) / name, 60 * MB)
    with pytest.raises(LimitExceeded, match="workspace limit"):
        await rollout.upload(tmp_path / "large")
    with pytest.raises(WorkspaceError, match="128 levels"):
        await rollout.upload(make(tmp_path / "deep", {"d/" * 128 + "file": b""}))
    await sh(rollout, f"mkdir -p sparse deep/{'d/' * 129}; truncate -s 60M sparse/a sparse/b")
    for name, text in {"sparse": "workspace limit", "deep": "128 levels"}.items():
        with pytest.raises(LimitExceeded, match=text):
            await rollout.download(name, tmp_path / "back")
    assert not (tmp_path / "back").exists() and await sh(rollout, "ls") == "deep\nsparse"


async def test_a_full_node_disk_is_a_fault_that_leaves_nothing(tmp_path):
    home = make(tmp_path / "home", {str(number): os.urandom(MB) for number in range(12)} | {"large": bytes(40 * MB)})
    with small_disk(tmp_path / "rig/n0", "8m") as disk:
        rig = Rig(tmp_path / "rig", PROBE, servers_per_node=1)
        rig.prefix = disk.prefix
        with rig:
            async with rig.connect() as fleet, fleet.rollout() as rollout:
                for local in (home, home / "large"):
                    with pytest.raises(WorkspaceError, match="No space left"):
                        await rollout.upload(local)
                await eventually(lambda: not list(disk.path.glob("envfleet-work/drafts/*")))
                await rollout.upload(home / "0")
                assert await sh(rollout, "ls") == "0"


async def test_the_cache_gives_way_when_the_disk_runs_low(tmp_path):
    def cached():
        return list(disk.path.glob("envfleet-work/blobs/*"))

    large = make(tmp_path / "large", {str(number): os.urandom(MB) for number in range(53)})
    with small_disk(tmp_path / "rig/n0", "64m") as disk:
        rig = Rig(tmp_path / "rig", PROBE, servers_per_node=1)
        rig.prefix = disk.prefix
        with rig:
            async with rig.connect() as fleet, fleet.rollout() as rollout:
                for _ in range(14):
                    await rollout.write("small", os.urandom(MB))
                assert len(cached()) == 14
                await rollout.upload(large)
                await rollout.write("small", content := os.urandom(MB))
                await eventually(lambda: not cached())
                assert await rollout.read("small") == content
