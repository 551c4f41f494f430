"""Pulls, by the real skopeo from a real registry."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from envfleet import RolloutLost, spec
from envfleet.images import config_files, credentials, debian, pulls
from envfleet.images.image import ImageSource
from images import bases
from images.stores import LIMITS, failure_of, get, layer, layers_on_disk, text_in
from support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.images]

PASSWORD, PASSWORD_HASH = "open-sesame-7", "$2b$04$D4Ss8j0VaN6SLhjgZP0D1OXF5Y/GTx2P2387JTBhVeKESuzM8ngBK"
LARGE = "x" * 6_000_000


async def test_all_who_ask_on_a_machine_share_one_pull(stores, registry, tmp_path):
    reference = registry.push("wanted", layer(tmp_path, {"word": "one"}))
    nodes = [stores.new() for _ in range(3)]
    images = await asyncio.gather(*(get(node, reference) for node in nodes for _ in range(20)))
    assert {text_in(image, "word") for image in images} == {"one"}
    assert registry.pulls("wanted") == 1
    assert all((node.held, node.fetching) == ({reference}, {}) for node in nodes)


async def test_images_share_their_layers(stores, registry, tmp_path):
    base, store = layer(tmp_path, {"base": "shared"}), stores.new()
    for tag in "ab":
        image = await get(store, registry.push(f"family:{tag}", base, layer(tmp_path, {"own": tag})))
        assert (text_in(image, "base"), text_in(image, "own")) == ("shared", tag)
    assert (len(layers_on_disk(image)), registry.pulls("family")) == (3, 1)


async def test_a_new_fleet_follows_a_tag_and_does_without_its_registry(stores, tmp_path):
    with bases.Registry(tmp_path / "registry") as registry:
        reference, first = registry.push("moving", layer(tmp_path, {"word": "old"})), stores.new()
        await get(first, reference)
        link = next(registry.folder.glob("data/**/tags/latest/current/link"))
        by_digest = f"{registry.address}/moving@{link.read_text()}"
        registry.push("moving", layer(tmp_path, {"word": "new"}))
        assert text_in(await get(first, reference), "word") == "old"
        assert text_in(await get(stores.new(), reference), "word") == "new"
        assert text_in(await get(first, by_digest), "word") == "old"
    later = stores.new()
    assert [text_in(await get(later, each), "word") for each in (reference, by_digest)] == ["new", "old"]


async def test_a_failed_pull_says_why(stores, registry):
    store = stores.new()
    said = await failure_of(store, f"{registry.address}/absent:1")
    assert "absent:1 could not be pulled" in said and "manifest unknown" in said and "Check its name" in said
    assert (store.held, store.fetching) == (set(), {})


async def test_a_login_serves_pulls_and_nothing_else(stores, tmp_path, monkeypatch):
    def log_in(password):
        secret = base64.b64encode(f"ada:{password}".encode()).decode()
        monkeypatch.setenv(credentials.AUTH_VARIABLE, json.dumps({"auths": {registry.address: {"auth": secret}}}))
        return secret

    (tmp_path / "users").write_text(f"ada:{PASSWORD_HASH}\n")
    login = {"auth": {"htpasswd": {"realm": "tests", "path": str(tmp_path / "users")}}}
    with bases.Registry(tmp_path / "registry", settings=login) as registry:
        reference = registry.push("private", bases.busybox(), login=f"ada:{PASSWORD}")
        monkeypatch.setenv(credentials.AUTH_VARIABLE, "{}")
        assert "docker login" in await failure_of(stores.new(), reference)
        wrong = log_in("not-the-password")
        said = await failure_of(stores.new(), reference)
        assert "docker login" in said and wrong not in said and "not-the-password" not in said

        secret = log_in(PASSWORD)
        look = "RUN cat /proc/*/environ /proc/*/cmdline $(find /run /etc -type f) >/seen"
        image = await get(stores.new(), stores.source(f"FROM {reference}\n{look}"))
        assert "PATH=" in text_in(image, "seen")
        assert subprocess.run(["grep", "-rlF", "-e", secret, "-e", PASSWORD, stores.folder]).returncode == 1
        url = f"http://{registry.address}/v2/private/tags/list"
        assert "401" in await failure_of(stores.new(), stores.source(f"FROM scratch\nADD {url} /tags"))

        monkeypatch.setenv(credentials.AUTH_VARIABLE, "{}")
        assert "docker login" in await failure_of(stores.new(), reference)  # Though it is in the cache.


async def test_a_registry_elsewhere_needs_a_certificate_that_is_trusted(stores, registry, tmp_path, monkeypatch):
    monkeypatch.setattr(config_files, "is_loopback", lambda registry: False)
    tls = {"certificate": str(tmp_path / "certificate"), "key": str(tmp_path / "key")}
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", tls["certificate"], "-keyout", tls["key"]], check=True)
    word = layer(tmp_path, {"word": "safe"})
    with bases.Registry(tmp_path / "registry", settings={"http": {"tls": tls}}) as secure:
        reference, plain = secure.push("secure", word), registry.push("plain", word)
        assert "images.certificates" in await failure_of(stores.new(), reference)
        assert "images.insecure" in await failure_of(stores.new(), plain)
        store = stores.new(certificates=(tmp_path / "certificate").read_text(), insecure=[registry.address])
        assert [text_in(await get(store, each), "word") for each in (reference, plain)] == ["safe", "safe"]


async def test_an_image_for_another_processor_is_refused(stores, registry, tmp_path):
    reference = registry.push("foreign", layer(tmp_path, {"a": "a"}), architecture="s390x")
    assert "is for s390x processors" in await failure_of(stores.new(), reference)


async def test_a_registry_has_a_mirror_tried_first(stores, registry, tmp_path):
    with bases.Registry(tmp_path / "mirror") as mirror:
        both, only = (registry.push(name, layer(tmp_path, {"from": "registry"})) for name in ("both", "only"))
        mirror.push("copies/both", layer(tmp_path, {"from": "mirror"}))
        store = stores.new(mirrors={registry.address: f"{mirror.address}/copies"})
        assert [text_in(await get(store, each), "from") for each in (both, only)] == ["mirror", "registry"]


async def test_a_stand_in_serves_only_the_fleet_that_names_it(stores, registry, tmp_path):
    real, other = (registry.push(name, layer(tmp_path, {"word": name})) for name in ("real", "other"))
    sources = [real, stores.source(f"FROM {real}"), stores.source(f"ARG BASE={real}\nFROM $BASE\nWORKDIR /app")]
    store = stores.new(mirrors={real: other})
    assert [text_in(await get(store, each), "word") for each in sources] == ["other"] * 3
    store.configure(spec.Images())
    assert not store.held
    assert [text_in(await get(store, each), "word") for each in sources] == ["real"] * 3


async def test_a_node_without_debians_keys_pulls_instead(stores, registry, busybox, tmp_path, monkeypatch):
    mirrors = {busybox: f"deb http://{registry.address}/debian bookworm main"}
    if debian.can_be_made():
        assert "does not have a Release file" in await failure_of(stores.new(mirrors=mirrors), busybox)
    monkeypatch.setattr(debian, "KEYRING", tmp_path / "absent")
    assert "nobody" in text_in(await get(stores.new(mirrors=mirrors), busybox), "etc/passwd")


async def test_a_registry_that_is_busy_is_asked_again(stores, registry, front, tmp_path, monkeypatch):
    monkeypatch.setattr(pulls, "RETRY_DELAYS", (0.01, 0.01))
    reference = front.serving(registry.push("busy", layer(tmp_path, {"word": "at last"})))
    front.refusals = 1000
    said = await failure_of(stores.new(), reference)
    assert "429" in said and "mirror" in said
    front.refusals = (1000 - front.refusals) * 2 // 3  # All but the last of three attempts.
    assert text_in(await get(stores.new(), reference), "word") == "at last"


async def test_a_slow_pull_shows_progress_and_outlasts_its_caller(stores, registry, front, tmp_path):
    reference, store = front.serving(registry.push("slow", layer(tmp_path, {"large": LARGE}))), stores.new()
    front.go_on.clear()
    asking = asyncio.ensure_future(get(store, reference))
    await eventually(lambda: store.fetching.get(reference) == "pulling: 3 MB downloaded")
    asking.cancel()
    front.go_on.set()
    await eventually(lambda: store.held == {reference} and not store.fetching)
    assert registry.pulls("slow") == 1


async def test_a_cached_image_does_not_wait_for_pulls(stores, registry, front, busybox, tmp_path, monkeypatch):
    monkeypatch.setattr("envfleet.images.store.MAX_PULLS", 1)
    await get(stores.new(), busybox)
    slow, store = front.serving(registry.push("cold", layer(tmp_path, {"large": LARGE}))), stores.new()
    front.go_on.clear()
    pulling = asyncio.ensure_future(get(store, slow))
    await eventually(lambda: store.fetching.get(slow, "").startswith("pulling"))
    checking = asyncio.ensure_future(get(store, busybox))
    await eventually(checking.done)
    assert checking.result().key == busybox and not pulling.done()
    front.go_on.set()
    await pulling


@pytest.mark.parametrize(
    "work",
    [
        "from envfleet.images import programs; work = programs.programs()",
        "from envfleet.images import debian; work = debian.write_build_folder(f'deb {url} bookworm main', folder)",
    ],
    ids=["installer", "apt-get"],
)
async def test_a_download_ends_with_a_killed_agent(tmp_path, work):
    if "debian" in work and not debian.can_be_made():
        pytest.skip("needs apt")
    script = f"import asyncio, pathlib, sys; url, folder = sys.argv[1], pathlib.Path(sys.argv[2]); {work}"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        variables = {"PATH": os.environ["PATH"], "ENVFLEET_CACHE": str(tmp_path), "ENVFLEET_CONDA_CHANNEL": url}
        command = [sys.executable, "-c", f"{script}; asyncio.run(work)", url, tmp_path]
        silent.settimeout(60)
        with subprocess.Popen(command, env=variables) as agent:
            try:
                connection, _ = silent.accept()
                children = psutil.Process(agent.pid).children(recursive=True)
            finally:
                agent.kill()
        with connection:
            await eventually(lambda: children and not any(map(is_running, children)), timeout=15)


async def test_a_pull_that_stalls_fails(stores, registry, front, tmp_path, monkeypatch):
    monkeypatch.setattr(pulls, "RETRY_DELAYS", ())
    monkeypatch.setattr(pulls, "STALL_TIMEOUT", 0.1)
    front.go_on.clear()
    reference = front.serving(registry.push("stalled", layer(tmp_path, {"large": LARGE})))
    assert "nothing arrived" in await failure_of(stores.new(), reference)


async def test_a_store_that_closes_ends_its_pulls(stores, registry, front, tmp_path):
    reference, store = front.serving(registry.push("cut", layer(tmp_path, {"large": LARGE}))), stores.new()
    front.go_on.clear()
    asking = asyncio.ensure_future(store.get(ImageSource(reference), LIMITS))
    await eventually(lambda: list(stores.folder.glob("a/jobs/*/files/*/*")))
    await store.close()
    with pytest.raises(RolloutLost) as raised:
        await asking
    assert raised.value.reason == "node_lost"
    assert not list(stores.folder.glob("a/jobs/*"))


async def test_an_agent_killed_in_a_pull_leaves_nothing_broken(stores, registry, front, tmp_path):
    reference = front.serving(registry.push("killed", layer(tmp_path, {"a": "a"}), layer(tmp_path, {"large": LARGE})))
    other = registry.push("bystander", layer(tmp_path, {"b": "b"}))
    script = "import asyncio, pathlib, sys; from images.stores import Stores, get; "
    script += "asyncio.run(get(Stores(pathlib.Path(sys.argv[1])).new(), sys.argv[2]))"
    front.go_on.clear()
    with subprocess.Popen(
        [sys.executable, "-c", script, stores.folder, reference], cwd=Path(__file__).parents[1]
    ) as agent:
        try:
            await eventually(lambda: list(stores.folder.glob("a/storage/overlay/*/diff/a")))
            children = psutil.Process(agent.pid).children(recursive=True)
            assert "skopeo" in [child.name() for child in children]
        finally:
            agent.kill()
    await eventually(lambda: not any(map(is_running, children)))
    assert str(stores.folder) not in Path("/proc/self/mountinfo").read_text()

    store = stores.new()
    image = await get(store, other)
    await eventually(lambda: len(layers_on_disk(image)) == 1 and not list(stores.folder.glob("a/jobs/*")))
    front.go_on.set()
    assert text_in(await get(store, reference), "large") == LARGE


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
