"""What the store of images decides without any image: its settings, keys, sent folders and order of eviction."""

import io
import os
import random
import subprocess
import sys
import tarfile

import pytest
from pydantic import ValidationError

from envfleet import SpecError, image_keys, image_mirrors, spec
from envfleet.images import eviction
from envfleet.images.build_log import BuildLog
from envfleet.images.catalog import Catalog, Layer, StoredImage
from envfleet.images.store import ImageStore
from support import write_files


def test_mirrors_are_of_registries_or_of_images():
    source = "deb http://127.0.0.1:3142/debian bookworm main"
    places = {"docker.io": "10.0.0.5:5000/hub", "ghcr.io/team": "cache:5000", "registry:5000/": "localhost"}
    images = {"node:20": "localhost:5000/node:1", "ubuntu": "team/ubuntu", "ghcr.io/team/a:1": source}
    mirrors = spec.Images(mirrors=places | images).mirrors
    assert list(image_mirrors.of_registries(mirrors)) == ["docker.io", "ghcr.io/team", "registry:5000"]
    assert image_mirrors.stand_ins(mirrors) == {
        "docker.io/library/node:20": "localhost:5000/node:1",
        "docker.io/library/ubuntu:latest": "docker.io/team/ubuntu:latest",
        "ghcr.io/team/a:1": source,
    }


@pytest.mark.parametrize(
    ("images", "complaint"),
    [
        ({"mirrors": {"docker.io": "https://mirror.example.com"}}, "is a registry, so its mirror"),
        ({"mirrors": {"docker.io": "deb http://example.com/debian bookworm main"}}, "is a registry, so its mirror"),
        ({"mirrors": {"https://docker.io": "example.com"}}, "neither a registry"),
        ({"mirrors": {"docker.io": "ada:secret@example.com"}}, "holds no login"),
        ({"mirrors": {"debian:12": "deb [trusted=yes] http://example.com/debian bookworm main"}}, "is an image"),
        ({"mirrors": {"debian:12": "deb http://example.com/debian bookworm main\ndeb x y z"}}, "is an image"),
        ({"insecure": ["http://example.com"]}, "not a registry"),
        ({"certificates": "./ca.pem"}, "text of a PEM file"),
    ],
)
def test_bad_settings_are_named(images, complaint):
    with pytest.raises(ValidationError, match=complaint):
        spec.Images(**images)


def test_a_user_can_copy_a_folder_that_is_read_only(tmp_path):
    folder = write_files(tmp_path / "context", {"Dockerfile": "", "fixed/deep/file": ""})
    for name in ("fixed/deep", "fixed"):
        (folder / name).chmod(0o555)
    script = "import pathlib, sys, envfleet.image_keys as keys; keys.copy_folder(*map(pathlib.Path, sys.argv[1:]))"
    as_a_user = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"]
    subprocess.run([*as_a_user, sys.executable, "-c", script, folder, tmp_path / "copy"], check=True)
    assert image_keys.of_folder(tmp_path / "copy") == image_keys.of_folder(folder)


def entry(name, kind=tarfile.REGTYPE, target=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


async def test_a_sent_folder_must_be_the_one_that_its_key_names(tmp_path):
    folder = write_files(tmp_path / "folder", {"Dockerfile": "FROM scratch", "a/b": "right"})
    (folder / "link").symlink_to("/absent")
    key, outside = image_keys.of_folder(folder), tmp_path / "outside"
    image_keys.pack_folder(folder, whole := io.BytesIO())
    bad = [b"", b"junk" * 999, whole.getvalue()[:520], whole.getvalue().replace(b"right", b"wrong")]
    for members in (
        [entry("../../../outside")],
        [entry(str(outside))],
        [entry("up", tarfile.SYMTYPE, str(tmp_path)), entry("up/outside")],
        [entry("twice", tarfile.SYMTYPE, str(outside)), entry("twice")],
        [entry("twice", tarfile.SYMTYPE, str(tmp_path)), entry("twice", tarfile.DIRTYPE), entry("twice/outside")],
        [entry("hard", tarfile.LNKTYPE, str(folder / "a/b"))],
        [entry("device", tarfile.CHRTYPE)],
        [entry("x" * 300)],
        [entry("empty", tarfile.SYMTYPE, "")],
    ):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
            for member in members:
                tar.addfile(member)
        bad.append(packed.getvalue())
    store, file = ImageStore(tmp_path / "node", lambda: None), tmp_path / "tar"
    for each in bad:
        file.write_bytes(each)
        with pytest.raises(SpecError):
            await store.add_folder(key, file)
        assert not store.has_folder(key) and not outside.exists() and not list(tmp_path.glob("node/folders/*"))
    file.write_bytes(whole.getvalue())
    await store.add_folder(key, file)
    assert store.has_folder(key)


@pytest.mark.parametrize(
    ("lines", "missing"),
    [
        (["[1/2] STEP 1/3: FROM a:1 AS b", "Error: creating build container: a:1: image not known"], "a:1"),
        (["STEP 2/2: COPY --from=a /x /", "Error: COPY --from=a: no stage or image found with that name"], "a"),
        (["STEP 2/2: COPY --from=9 /x /", "Error: COPY --from=9: no stage or image found with that name"], ""),
        (["STEP 1/2: FROM a:1", "STEP 2/2: RUN false", 'Error: building at STEP "RUN false": exit status 1'], ""),
    ],
)
def test_a_log_names_the_image_that_a_build_lacks(lines, missing):
    log = BuildLog()
    for line in lines:
        log.add(line)
    assert log.missing == missing


def test_eviction_frees_enough_and_spares_all_that_is_in_use():
    chance = random.Random(1)
    for _ in range(300):
        layers = {}
        for name in map(str, range(12)):
            layers[name] = Layer(name, parent=chance.choice(["", *layers]), size=chance.randint(1, 9))
        stored = Catalog({name: StoredImage(name, layer=name) for name in layers}, layers)
        in_use, excess = chance.sample(list(layers), 2), chance.randint(0, 50)
        chosen = eviction.choose(stored, {name: chance.random() for name in layers}, in_use, excess)

        def freed(images, stored=stored):
            return stored.size(stored.layers.keys() - stored.under(stored.images.keys() - set(images)))

        needed = stored.under(in_use)
        assert needed.isdisjoint(chosen)
        assert freed(chosen) >= min(excess, stored.size(layers.keys() - needed))
        assert not chosen or freed(chosen[:-1]) < excess
