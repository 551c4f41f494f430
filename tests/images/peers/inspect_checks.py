"""Inspect's own checks of a sandbox, and a few more. pytest runs this file in Inspect's virtualenv."""

import os
from pathlib import Path

import pytest
import pytest_asyncio
from inspect_ai.util import ComposeConfig, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from envfleet import SpecError
from envfleet.adapters.inspect_config import service_of

KIND = registry_find_sandboxenv("envfleet")


@pytest_asyncio.fixture
async def sandbox_env():
    environments = await KIND.sample_init("checks", os.environ["SANDBOX_CONFIG"], {})
    yield environments["default"]
    await KIND.sample_cleanup("checks", None, environments, False)


async def test_ours_a_file_of_whole_pieces_replaces_a_longer_one(sandbox_env):
    await sandbox_env.write_file("a", os.urandom(17 * 2**20))
    for content in (os.urandom(8 * 2**20), b"a\r\n"):
        await sandbox_env.write_file("a", content)
        assert await sandbox_env.read_file("a", text=False) == content


async def test_ours_mistakes_leave_the_box_usable(sandbox_env):
    with pytest.raises(ValueError, match="embedded null byte"):
        await sandbox_env.exec(["echo", "\0"])
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox_env.read_file("/etc/passwd", user="absent")
    assert (await sandbox_env.exec(["absent"])).returncode == 127
    assert (await sandbox_env.exec(["bash", "-c", "/etc/passwd"])).returncode == 126
    assert not (await sandbox_env.exec(["true"], cwd="/absent")).success
    assert (await sandbox_env.exec(["sleep", "3"])).success  # Longer than the fleet's `call_timeout`.


def test_ours_a_compose_service_becomes_a_box(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "mine")
    (tmp_path / "compose.yaml").write_text("""
        services:
          main:
            build: {context: in}
            command: sh -c "sleep infinity"
            environment: [MINE, UNSET, "A=${SAMPLE_METADATA_A}$$", "B=${UNSET:-b}"]
            deploy: {resources: {limits: {cpus: "0.5", memory: 1gb}}}
    """)
    service = service_of(str(tmp_path / "compose.yaml"), {"a": 1})
    box = service.box
    assert (service.name, box.image, box.cpus, box.memory, box.network) == ("main", tmp_path / "in", 0.5, "1gb", True)
    assert box.variables == {"MINE": "mine", "A": "1$", "B": "b"}
    box = service_of("/task/Dockerfile", {}).box
    assert (box.image, box.network) == (Path("/task"), False)


@pytest.mark.parametrize(
    ("services", "said"),
    [
        ({"a": {"image": "a"}, "b": {"image": "b"}}, "2 services"),
        ({"a": {"image": "a", "volumes": ["a:/a"], "command": "nginx"}}, "`volumes`, `command`"),
        ({"a": {"image": "a", "network_mode": "host"}}, "`network_mode`"),
        ({"a": {"build": {"dockerfile": "other.Dockerfile"}}}, "cannot build from"),
        ({"a": {"image": "${A:?needed}"}}, "cannot fill in"),
        ({"a": {}}, "neither `image` nor `build`"),
    ],
)
def test_ours_what_cannot_be_applied_is_refused_by_name(services, said):
    with pytest.raises(SpecError, match=said):
        service_of(ComposeConfig(services=services), {})
