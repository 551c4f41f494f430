"""What a node keeps of images, and the copies that it gives to another."""

import shutil
import tarfile

import pytest

from envfleet import RolloutLost, spec
from envfleet.images.image import ImageSource
from images.stores import LIMITS, file_in, get, layer, layers_on_disk, text_in

pytestmark = [pytest.mark.slow, pytest.mark.images]


async def test_the_least_recently_used_image_goes_but_never_one_in_use(stores, registry, tmp_path):
    base = layer(tmp_path, {"base": "shared"})
    a, b, c, d, e = (registry.push(f"kept:{tag}", base, layer(tmp_path, {"own": tag * 2**20})) for tag in "abcde")
    neighbour, store = stores.new(), stores.new(disk="3.5MB")
    in_use = await neighbour.get(ImageSource(a), LIMITS)
    for each in (b, c, b, d):
        image = await get(store, each)
    assert store.held == {b, d} and len(layers_on_disk(image)) == 4

    store.configure(spec.Images(disk="1MB"))
    assert text_in(await get(store, e), "base") == "shared"
    assert store.held == {e} and text_in(in_use, "own") == "a" * 2**20
    in_use.release()
    await get(store, b)
    assert file_in(in_use, "own") is None
    assert text_in(await get(neighbour, a), "own") == "a" * 2**20


async def test_an_evicted_build_takes_its_steps_along(stores, registry, busybox, tmp_path):
    store = stores.new(disk="1MB")
    await get(store, stores.source(f"FROM {busybox}\nRUN echo 1 >/one\nENV A=b\nRUN echo 2 >/two"))
    image = await get(store, registry.push("small", layer(tmp_path, {"a": "a"})))
    assert len(layers_on_disk(image)) == 1


async def copy(key, source, target, file):
    """Copy an image as nodes do, and return how many layers went."""
    lacking = await target.lacking(await source.layers(key))
    await source.export(key, lacking, file)
    with tarfile.open(file) as tar:
        assert len(tar.getnames()) == len(lacking) + 2
    await target.receive(key, file)
    assert key in target.held and not target.fetching
    assert await target.layers(key) == await source.layers(key)
    return len(lacking)


async def test_a_copy_has_only_the_layers_that_are_lacking(stores, registry, tmp_path):
    x, y, z = (layer(tmp_path, {name: name}) for name in "xyz")
    first, second, third = (stores.new(machine) for machine in "abc")
    for tag, layers, sent in [("1", [x, y], 2), ("2", [x, y, z, y], 1), ("3", [z, x], 0), ("4", [x], 0)]:
        key = registry.push(f"copied:{tag}", *layers, config={"User": tag})
        await get(first, key)
        assert await copy(key, first, second, tmp_path / "copy") == sent
        image = await get(second, key)
        assert (image.user, text_in(image, "x"), len(image.layers)) == (tag, "x", len(layers))
    assert await copy(f"{registry.address}/copied:2", second, third, tmp_path / "copy") == 3
    assert registry.pulls("copied") == 1


async def test_a_copy_of_a_build_is_the_same_image(stores, busybox, tmp_path):
    steps = "RUN echo made >/made && chown 5:6 /made && chmod 4755 /made && rm /bin/vi\nENV A=b\nWORKDIR /app"
    source, (first, second) = stores.source(f"FROM {busybox}\n{steps}"), (stores.new(machine) for machine in "ab")
    built = await get(first, source)
    assert await copy(busybox, first, second, tmp_path / "copy") == 1
    assert await copy(source.key, first, second, tmp_path / "copy") == len(built.layers) - 1
    for store in (second, stores.new("b")):
        image = await get(store, ImageSource(source.key))
        assert (image.id, image.variables["A"], image.workdir) == (built.id, "b", "/app")
        made = file_in(image, "made").stat()
        assert (made.st_uid, made.st_gid, made.st_mode & 0o7777) == (5, 6, 0o4755)
        assert file_in(image, "bin/vi").is_char_device()  # overlayfs's mark of a removed file.
    assert text_in(await get(second, stores.source(f"FROM {busybox}\nRUN echo on >/copy")), "copy") == "on"


async def test_a_copy_that_would_fill_a_disk_is_refused(stores, registry, tmp_path, monkeypatch):
    key = registry.push("bulky", layer(tmp_path, {"large": "x" * 2**21}))
    first, second, file = stores.new("a"), stores.new("b"), tmp_path / "copy"
    await get(first, key)
    await first.export(key, layers := await first.layers(key), file)
    nearly_full = shutil.disk_usage(tmp_path)._replace(total=2**40, free=2**31 + 3 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(RolloutLost, match="needs 4 MiB of disk to store"):
        await second.receive(key, file)
    with pytest.raises(RolloutLost, match="needs 4 MiB of disk to export"):
        await first.export(key, layers, file)
    assert not file.exists() and not second.held


async def test_a_damaged_copy_is_refused(stores, registry, tmp_path):
    key = registry.push("damaged", layer(tmp_path, {"word": "right" * 9999}))
    first, second, file = stores.new("a"), stores.new("b"), tmp_path / "copy"
    await get(first, key)
    await first.export(key, [], file)
    without_layers = file.read_bytes()
    await first.export(key, await first.layers(key), file)
    whole = file.read_bytes()
    for damaged in (b"", b"junk" * 999, whole[:30_000], whole.replace(b"right", b"wrong"), without_layers):
        file.write_bytes(damaged)
        with pytest.raises(RolloutLost) as raised:
            await second.receive(key, file)
        assert raised.value.reason == "node_unfit" and not second.held and not second.fetching
    file.write_bytes(whole)
    await second.receive(key, file)
    assert text_in(await get(second, key), "word") == "right" * 9999
