"""A folder's stream, cut anywhere or written by a stranger, and the threads that handle it."""

import asyncio
import contextlib
import os
import threading

import pytest

from envfleet import LimitExceeded, WorkspaceError
from envfleet.client import saving, sources
from envfleet.node.outgoing import OutgoingFolder
from envfleet.runtimes import workspace
from envfleet.system.threads import finish_in_thread, outlast, share_in_thread
from envfleet.wire import packing
from envfleet.wire.packing import Entry, Kind
from envfleet.wire.unpacking import Unpacker

TOP = Entry(Kind.FOLDER, b"", 0o755)


def stream_of(*entries):
    return packing.START + b"".join(map(packing._header, entries))


def unpack(draft, *chunks):
    with contextlib.closing(Unpacker(str(draft))) as unpacker:
        for chunk in chunks:
            unpacker.write(chunk)
        unpacker.finish()


@pytest.mark.parametrize("size", [1, 2, 3, 7, 19, 1000])
def test_a_stream_may_arrive_in_pieces_of_any_size(tmp_path, size):
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/file").write_bytes(os.urandom(50))
    (tmp_path / "in/empty").touch()
    (tmp_path / "in/link").symlink_to("sub")
    source = sources.survey(tmp_path / "in")
    stream = memoryview(packing.START + b"".join(source.chunks()))
    unpack(tmp_path / "out", *(stream[start : start + size] for start in range(0, len(stream), size)))
    assert sources.survey(tmp_path / "out").digest() == source.digest()


EXIT = Entry(Kind.LINK, b"exit", target=b"../outside")
MALFORMED = {
    "empty": b"",
    "another format": b"PK\3\4" * 10,
    "no top": stream_of(Entry(Kind.FILE, b"x")),
    "cut in a header": stream_of(TOP, Entry(Kind.FILE, b"x"))[:-1],
    "cut in a file": stream_of(TOP, Entry(Kind.FILE, b"x", size=1)),
    "a long header": stream_of(TOP) + b"\xff" * 4,
    "no msgpack": stream_of(TOP) + b"\0\0\0\1\xc1",
    "a negative size": stream_of(TOP, Entry(Kind.FILE, b"x", size=-1)),
    "a NUL": stream_of(TOP, Entry(Kind.FILE, b"x\0")),
    "upwards": stream_of(TOP, Entry(Kind.FILE, b"../outside/x")),
    "the parent as a folder": stream_of(TOP, Entry(Kind.FOLDER, b"..")),
    "through a link": stream_of(TOP, EXIT, Entry(Kind.FILE, b"exit/x")),
    "a folder over a link": stream_of(TOP, EXIT, Entry(Kind.FOLDER, b"exit")),
    "a file over a link": stream_of(TOP, Entry(Kind.LINK, b"x", target=b"../outside/x"), Entry(Kind.FILE, b"x")),
    "a hard link outwards": stream_of(TOP, EXIT, Entry(Kind.HARD_LINK, b"x", target=b"exit/secret")),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_stream_is_refused_and_touches_nothing_else(tmp_path, name):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").touch()
    with pytest.raises(WorkspaceError, match="malformed"):
        unpack(tmp_path / "draft", MALFORMED[name])
    assert os.listdir(tmp_path / "outside") == ["secret"] and (tmp_path / "outside/secret").stat().st_nlink == 1


@pytest.mark.parametrize("target", [b"/", b"..", b"a/../b"])
def test_a_client_saves_no_folder_with_a_link_that_may_lead_outside(tmp_path, target):
    with contextlib.closing(Unpacker(str(tmp_path / "draft"))) as unpacker:
        unpacker.write(stream_of(TOP, Entry(Kind.LINK, b"link", target=target)))
        with pytest.raises(WorkspaceError, match="leads outside"):
            saving._put_in_place(unpacker, str(tmp_path / "draft"), tmp_path / "target")
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize(("path", "fit"), [(b"x", 200_000), (b"x" * 4096, 16_384)], ids=["entries", "paths"])
def test_entries_and_paths_have_a_limit(path, fit):
    tally, entry = packing.Tally(None), Entry(Kind.FILE, path)
    for each in [TOP] + [entry] * fit:
        tally.add(each)
    with pytest.raises(LimitExceeded):
        tally.add(entry)


def workspace_at(path):
    return workspace.Workspace(str(path), "/workspace", None)


def test_a_folder_with_too_many_names_is_refused_though_some_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MAX_ENTRIES", 10)
    for number in range(10):
        (tmp_path / f"file{number}").touch()
        os.mkfifo(tmp_path / f"pipe{number}")
    with pytest.raises(LimitExceeded, match="over 10 entries"):
        OutgoingFolder(workspace_at(tmp_path), ".", 2**20)


def test_a_link_that_is_replaced_while_it_is_listed_is_left_out(tmp_path, monkeypatch):
    def read_and_replace(name, dir_fd):
        monkeypatch.undo()
        target = os.readlink(name, dir_fd=dir_fd)
        (tmp_path / "in/link").unlink()
        (tmp_path / "in/link").mkdir()
        return target

    (tmp_path / "in").mkdir()
    (tmp_path / "in/link").symlink_to("/elsewhere")
    monkeypatch.setattr(os, "readlink", read_and_replace)
    unpack(tmp_path / "out", *list(OutgoingFolder(workspace_at(tmp_path), "in", 2**20).stream())[:-1])
    assert os.listdir(tmp_path / "out") == []


def test_listing_a_folder_has_a_limit_of_cpu_time(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_LISTING_SECONDS", 0)
    (tmp_path / "link").symlink_to("a/../" * 500 + "../outside")
    with pytest.raises(LimitExceeded, match="to list"):
        OutgoingFolder(workspace_at(tmp_path), ".", 2**20)
    with pytest.raises(LimitExceeded, match="to list"):
        workspace_at(tmp_path).listing(".")


async def test_a_shared_run_is_never_one_that_began_before_the_call():
    began, may_end, runs = threading.Event(), threading.Event(), []

    def work():
        runs.append(len(runs))
        began.set()
        may_end.wait()
        return runs[-1]

    first = asyncio.create_task(share_in_thread("key", work))
    await asyncio.to_thread(began.wait)
    later = [asyncio.create_task(share_in_thread("key", work)) for _ in range(3)]
    await asyncio.sleep(0)
    later.pop().cancel()
    may_end.set()
    assert await asyncio.gather(first, *later) == [0, 1, 1]


async def test_a_cancelled_caller_waits_for_its_thread():
    may_end = threading.Event()
    caller = asyncio.create_task(finish_in_thread(may_end.wait))
    for _ in range(10):
        await asyncio.sleep(0)
        caller.cancel()
    was_done = caller.done()
    may_end.set()
    await asyncio.wait([caller])
    assert not was_done and caller.cancelled()


async def test_a_cancellation_is_not_lost_while_a_failed_caller_waits_for_its_thread():
    async def fail():
        try:
            raise ConnectionResetError
        finally:
            await outlast(running)

    running = asyncio.get_running_loop().create_future()
    caller = asyncio.create_task(fail())
    await asyncio.sleep(0)
    caller.cancel()
    await asyncio.sleep(0)
    running.set_result(None)
    await asyncio.wait([caller])
    assert caller.cancelled()
