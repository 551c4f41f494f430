"""Files from a box's folders, through the store, into another's: the real scanner, database and restorer."""

import asyncio
import contextlib
import mmap
import os
import random
import shutil
from pathlib import Path

import pytest
from blake3 import blake3

from envfleet.balancer.snapshots import database
from envfleet.balancer.snapshots.records import Opening, Progress, Stored
from envfleet.balancer.snapshots.store import NotStored, Store
from envfleet.client import sources
from envfleet.errors import Unsaveable
from envfleet.node.snapshots import scanner, uploads, watches
from envfleet.node.snapshots.restorer import Restorer
from envfleet.node.snapshots.saver import Saver
from envfleet.runtimes.box import SavedFolder
from envfleet.wire import messages
from envfleet.wire.entries import CHUNK, MAX_KEPT_REPLIES, Entry, KeptReply
from envfleet.wire.packing import START
from envfleet.wire.unpacking import Unpacker
from snapshots import trees


class Box:
    """A workspace, and what a node and a balancer keep for it. `sent` counts the bytes of content that travelled."""

    def __init__(self, store, folder, limit=2**30, unmovable=b""):
        folder.mkdir()
        self.store, self.folder, self.name, self.sent, self.version = store, folder, folder.name, 0, 0
        self.tops = {b"workspace": SavedFolder(str(folder))}
        self.saver = Saver(scanner.Scanner(limit, unmovable))
        self.opening = Opening(self.name, messages.Open(), messages.Opened(self.name, "n", 1, False))

    async def save(self, parts=None, replies=(), mapped=frozenset()):
        def read(request):
            chunks = self.saver.read(request.places)
            self.sent += sum(map(len, chunks))
            return asyncio.ensure_future(asyncio.sleep(0, messages.Chunks(chunks)))

        saved = self.saver.save(self.version, self.tops, parts or {}, mapped)
        saved.replies = list(replies)
        await self.store.commit(self.opening, Progress(self.name, "n", saved.version), saved, read)
        self.version = saved.version
        return saved

    async def restore(self):
        shutil.rmtree(target := self.folder.with_suffix(".restored"), ignore_errors=True)
        target.mkdir()
        self.restorer = Restorer()
        async for batch in self.store.batches(self.name):
            self.restorer.add({b"workspace": SavedFolder(str(target))}, batch.entries, batch.chunks)
        self.restorer.finish()
        return target


@pytest.fixture
def store(tmp_path):
    made = Store()
    made.load(tmp_path / "store")
    yield made
    made.close()
    for each in list(watches._in_use):
        each.close()


@pytest.fixture
def box(store, tmp_path):
    return Box(store, tmp_path / "one")


def stored_bytes(tmp_path):
    return sum(file.stat().st_size for file in (tmp_path / "store").glob("*.sqlite"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("watched", ["all", "some", "none"])
async def test_what_comes_back_is_what_was_there(box, monkeypatch, seed, watched):
    monkeypatch.setattr(scanner, "WATCHED_ABOVE", 10**9 if watched == "none" else 0)
    if watched == "some":
        monkeypatch.setattr(watches, "_share_of", lambda limit: 8)
    chance = random.Random(seed)
    for step in range(60):
        for _ in range(chance.choice([1, 1, 5])):
            trees.change(box.folder, chance)
        await box.save()
        if step % 10 == 9:
            assert trees.read(await box.restore()) == trees.read(box.folder)
    assert len(trees.read(box.folder)) > 10


async def test_a_large_folder_is_not_read_again_when_little_has_changed(box, monkeypatch):
    for number in range(3 * scanner.WATCHED_ABOVE):
        (box.folder / f"{number % 20}").mkdir(exist_ok=True)
        (box.folder / f"{number % 20}/{number}").write_text(str(number))
    await box.save()
    await box.save()
    looked_at, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda name, **options: looked_at.append(name) or lstat(name, **options))
    assert ((saved := await box.save()).changed, saved.removed, looked_at) == ([], [], [])
    (box.folder / "7/7").write_text("other")
    assert [entry.path for entry in (await box.save()).changed] == [b"workspace/7/7"]
    assert sorted(looked_at) == [b"7", b"7"]


async def test_no_change_is_missed_when_the_kernel_loses_count(box):
    count = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 500
    if count > 20_000:
        pytest.skip("this machine's queue is too long to fill")
    files = [box.folder / str(number) for number in range(count)]
    for file in files:
        file.touch()
    await box.save()
    await box.save()
    for file in files:
        file.chmod(0o700)
    assert len((await box.save()).changed) == count


async def test_only_changes_travel_and_what_rollouts_share_is_held_once(store, box, tmp_path):
    content, other = random.randbytes(5 * CHUNK), Box(store, tmp_path / "two")
    for each in (box, other):
        (each.folder / "large").write_bytes(content)
        await each.save()
    assert (box.sent, other.sent) == (5 * CHUNK, 0)
    assert stored_bytes(tmp_path) < 6 * CHUNK
    with open(other.folder / "large", "ab") as file:
        file.write(b"more")
    await other.save()
    assert other.sent == 4
    await store.remove(box.name)
    assert (await other.restore() / "large").read_bytes() == content + b"more"
    (other.folder / "large").unlink()
    await other.save()
    assert stored_bytes(tmp_path) < CHUNK
    await store.remove(other.name)
    assert list((tmp_path / "store").iterdir()) == []


async def test_a_file_that_is_written_through_memory_is_read_again(box, monkeypatch):
    monkeypatch.setattr(scanner, "WATCHED_ABOVE", 0)
    monkeypatch.setattr(scanner, "_CLOCK_STEP", -1)
    (box.folder / "mapped").write_bytes(b"0")
    with open(box.folder / "mapped", "r+b") as file, mmap.mmap(file.fileno(), 1) as memory:
        for content in (b"1", b"2", b"3"):
            memory[:] = content
            await box.save(mapped={b"mapped"})
            assert (await box.restore() / "mapped").read_bytes() == content
        memory[:] = b"4"
    await box.save()
    assert (await box.restore() / "mapped").read_bytes() == b"4"


async def test_an_uploaded_folder_is_known_without_being_read_unless_it_has_changed(store, tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "_CLOCK_STEP", -1)
    (source := tmp_path / "source").mkdir()
    for size in (0, 1, CHUNK - 1, CHUNK, 2 * CHUNK + 7):
        (source / str(size)).write_bytes(random.randbytes(size))
    stream, remembered = START + b"".join(sources.survey(source).chunks()), uploads.RememberedUploads()
    for name in ("hashed", "remembered"):
        box, files = Box(store, tmp_path / name), remembered.observer_for("key")
        with contextlib.closing(Unpacker(str(box.folder / "upload"), observer=files)) as unpacker:
            for start in range(0, len(stream), 300_001):
                unpacker.write(stream[start : start + 300_001])
            unpacker.finish()
        remembered.add("key", files)
        box.saver.scanner.known_files = files.known()
        (box.folder / "upload/1").write_text("changed")
        read = []
        with monkeypatch.context() as patch:
            patch.setattr(scanner, "blake3", lambda data, read=read: read.append(data) or blake3(data))
            await box.save()
        assert (read, trees.read(await box.restore())) == ([b"changed"], trees.read(box.folder))


async def test_holes_neither_travel_nor_take_room(box):
    with open(box.folder / "sparse", "wb") as file:
        file.truncate(64 * CHUNK)
    await box.save()
    restored = (await box.restore() / "sparse").stat()
    assert (box.sent, restored.st_size, restored.st_blocks) == (0, 64 * CHUNK, 0)


async def test_no_link_is_followed(box, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("the node's")
    (box.folder / "folder").mkdir()
    (box.folder / "folder/secret").write_text("the model's")
    saved = box.saver.save(0, box.tops, {})
    shutil.rmtree(box.folder / "folder")
    (box.folder / "folder").symlink_to(outside)
    with pytest.raises(Unsaveable, match=r"'workspace/folder/secret' changed"):
        box.saver.read([messages.ChunkPlace(saved.changed[-1].path, 0)])
    before = trees.read(outside)
    await box.save()
    assert (box.sent, os.readlink(await box.restore() / "folder")) == (0, str(outside))
    for path in (b"workspace/folder/new", b"workspace/../outside/new", b"elsewhere/new"):
        with pytest.raises((OSError, Unsaveable)):
            Restorer().add(box.tops, [Entry(path, 0o100644)], [])
    assert trees.read(outside) == before


async def test_what_cannot_be_saved_is_named_and_saving_goes_on_once_it_is_gone(store, tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_ENTRIES", 150)
    box = Box(store, tmp_path / "one", limit=CHUNK, unmovable=b"/boxes/7")
    obstacles = {
        "over `limits.workspace`": lambda path: path.write_bytes(bytes(CHUNK + 1)),
        "over 128 folders deep": lambda path: os.makedirs(path / ("d/" * 130)),
        "over 150 files": lambda path: [os.makedirs(path / str(number)) for number in range(150)],
        "obstacle' holds the workspace's path": lambda path: path.write_text("cd /boxes/7/workspace"),
    }
    for number, (words, make) in enumerate(obstacles.items()):
        for name in ("before", "then"):
            (box.folder / name).write_text(str(number))
        make(obstacle := box.folder / "obstacle")
        for _ in range(2):
            with pytest.raises(Unsaveable, match=words):
                await box.save()
        shutil.rmtree(obstacle) if obstacle.is_dir() else obstacle.unlink()
        await box.save()
        assert trees.read(await box.restore()) == trees.read(box.folder)


async def test_a_full_store_keeps_the_last_snapshot_and_the_next_is_whole(box, monkeypatch, tmp_path):
    (box.folder / "first").write_text("1")
    await box.save()
    before = trees.read(box.folder)
    (box.folder / "second").write_bytes(random.randbytes(2 * CHUNK))
    with monkeypatch.context() as patch, pytest.raises(NotStored, match="its disk has only 3 MiB more"):
        patch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 3 * CHUNK))
        await box.save()
    assert trees.read(await box.restore()) == before
    assert (await box.save()).whole
    assert trees.read(await box.restore()) == trees.read(box.folder)


async def test_a_damaged_chunk_is_never_restored(box, store):
    (box.folder / "file").write_text("right")
    await box.save()
    await store._do(lambda: store._database._open().execute("UPDATE chunks SET data = ?", [b"wrong"]))
    with pytest.raises(Unsaveable, match="'workspace/file' is damaged"):
        await box.restore()


async def test_parts_and_replies_come_back_and_stay_out_of_the_box(box, store):
    parts = {"small": b"x", "empty": b"", "large": bytes(CHUNK) + random.randbytes(5 * CHUNK)}
    for number in range(MAX_KEPT_REPLIES + 2):
        await box.save(parts | {"gone": b"y"} if number == 0 else parts, [KeptReply(str(number), True, b"reply")])
    assert (list((await box.restore()).iterdir()), box.restorer.parts) == ([], parts)
    assert [reply.body for reply in await store.replies(box.name)] == [None] * 2 + [b"reply"] * MAX_KEPT_REPLIES


@pytest.mark.parametrize("rebooted", [False, True])
async def test_a_store_is_taken_up_again_unless_its_machine_has_restarted(box, store, tmp_path, monkeypatch, rebooted):
    (box.folder / "file").write_text("kept")
    await box.save()
    await store.copy(box.name, "twin")
    await store._do(store._database.close)
    booted = database.psutil.boot_time()
    monkeypatch.setattr(database.psutil, "boot_time", lambda: booted + 3600 * rebooted)
    with contextlib.closing(Store()) as box.store:
        left = Stored([(box.opening, Progress("one", "n", 1))], ["twin"])
        assert box.store.load(tmp_path / "store") == (Stored() if rebooted else left)
        if not rebooted:
            await box.store.remove("twin")
            assert trees.read(await box.restore()) == trees.read(box.folder)
            await box.store.remove(box.name)
    assert list((tmp_path / "store").iterdir()) == []
