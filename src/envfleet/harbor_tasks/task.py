"""One Harbor task, read and checked."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from envfleet import image_keys
from envfleet.errors import SpecError
from envfleet.harbor_tasks import files
from envfleet.harbor_tasks.listing import INSTRUCTION_FILE, OLD_SETTINGS_FILE, PARTS, SETTINGS_FILE, leads_out
from envfleet.harbor_tasks.settings import (
    MAIN_SERVICE,
    Environment,
    NetworkMode,
    Settings,
    read_settings,
    read_small_text,
)
from envfleet.harbor_tasks.variables import filled

TEST_SCRIPT = "test.sh"
SOLUTION_SCRIPT = "solve.sh"
_COMPOSE_FILE = "docker-compose.yaml"
_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)


class Unsupported(SpecError):
    """The refusal of a task that has no mistake, but needs what envfleet does not offer."""


@dataclass(frozen=True)
class WantedBox:
    """A box that a task asks for. `image` is a reference in full, or a folder to build.

    `copied` is a folder whose contents go into its working directory.
    """

    image: str | Path
    settings: Environment
    network: bool
    variables: dict[str, str]
    copied: Path | None = None


@dataclass(frozen=True)
class HarborTask:
    """A task that can be played. With no `verifier` its tests run in the model's box.

    `tests` is None if the verifier's image holds them, and `solution` if the task has none.
    """

    name: str
    folder: Path
    instruction: str
    settings: Settings
    agent: WantedBox
    verifier: WantedBox | None
    verifier_variables: dict[str, str]
    tests: list[Path] | None
    solution: list[Path] | None


def read_task(name: str, folder: Path, top: Path, available: Mapping[str, str]) -> HarborTask:
    """Read a task of the set in `top`, with its variables filled from `available`. This blocks.

    Raises SpecError, with its name and the reason, if it cannot be played.
    """
    try:
        return _read(name, folder, top, available)
    except SpecError as error:
        cause = error.message.replace(f"{folder}/", "")
        raise type(error)(f"Task {name} cannot be played. {cause}", hint=error.hint) from None
    except OSError as error:
        raise SpecError(f"Task {name} cannot be played. {error}.") from None


def without_canary(text: str) -> str:
    """An instruction without the comment lines at its top that mark it as a benchmark's, which no model is to see."""
    lines = text.split("\n")
    start = next((at for at, line in enumerate(lines) if not _CANARY.fullmatch(line.strip())), len(lines))
    start = next((at for at in range(start, len(lines)) if lines[at].strip()), len(lines))
    return "\n".join(lines[start:])


def _read(name: str, folder: Path, top: Path, available: Mapping[str, str]) -> HarborTask:
    real = Path(os.path.realpath(folder))
    for part in PARTS:
        if leads_out(folder / part, top):
            raise SpecError(f"{part} is a link that leads out of the tasks' folder.", hint="Put a copy there.")
    if (folder / OLD_SETTINGS_FILE).exists() and not (folder / SETTINGS_FILE).exists():
        raise SpecError("It is in Terminal-Bench 1's format.", hint="`harbor task migrate` converts it.")
    settings = read_settings(folder / SETTINGS_FILE)
    if lacking := _unsupported(folder, settings):
        raise Unsupported(f"It needs {', and '.join(lacking)}, which envfleet does not offer.")
    instruction = without_canary(read_small_text(folder / INSTRUCTION_FILE))
    if not instruction:
        raise SpecError(f"{INSTRUCTION_FILE} is empty.")
    if skills := settings.environment.skills_dir:  # Harbor leaves it to each agent to tell its model of these.
        instruction = f"{instruction.rstrip()}\n\nEach folder in {skills} is a skill, which its SKILL.md describes.\n"
    agent = _agent(folder, settings, available)
    verifier, tests = None, None
    own_image = _verifier_image(folder, settings)
    if settings.verifier.is_separate:
        verifier = _verifier(settings, agent, own_image, available)
    if own_image is None and (tests := _with_script(folder / "tests", TEST_SCRIPT, real)) is None:
        raise SpecError(f"It has no tests/{TEST_SCRIPT}.")
    solution = _with_script(folder / "solution", SOLUTION_SCRIPT, real)
    variables = filled(settings.verifier.env, available)
    return HarborTask(name, folder, instruction, settings, agent, verifier, variables, tests, solution)


def _unsupported(folder: Path, settings: Settings) -> list[str]:
    verifier = settings.verifier
    containers = [each for each in (settings.environment, verifier.environment) if each is not None]
    services = {each.service for each in settings.artifacts} | {each.service for each in verifier.collect}
    is_compose = (folder / "environment" / _COMPOSE_FILE).exists() or services - {MAIN_SERVICE}
    networks = {_agent_network(settings), _verifier_network(settings)}
    needs = {
        "Docker Compose": is_compose or (verifier.is_separate and (folder / "tests" / _COMPOSE_FILE).exists()),
        "several steps": settings.steps,
        "a GPU": any(each.gpus > 0 for each in containers),
        "a TPU": any(each.tpu is not None for each in containers),
        "a system other than Linux, such as Windows": any(each.os != "linux" for each in containers),
        "MCP servers": settings.environment.mcp_servers,
        "a network allowlist": "allowlist" in networks,
        "a network that changes before a shared verifier runs": len(networks) > 1 and not verifier.is_separate,
    }
    return [what for what, needed in needs.items() if needed]


def _agent_network(settings: Settings) -> NetworkMode:
    return settings.agent.network_mode or settings.environment.network


def _verifier_network(settings: Settings) -> NetworkMode:
    return settings.verifier.network_mode or (settings.verifier.environment or settings.environment).network


def _agent(folder: Path, settings: Settings, available: Mapping[str, str]) -> WantedBox:
    own, files_folder = settings.environment, folder / "environment"
    has_dockerfile = (files_folder / "Dockerfile").is_file()
    if not own.docker_image and not has_dockerfile:
        raise SpecError("It has no environment/Dockerfile, and names no `docker_image`.")
    image = image_keys.of_reference(own.docker_image) if own.docker_image else files_folder
    copied = files_folder if not has_dockerfile and files_folder.is_dir() else None
    return WantedBox(image, own, _agent_network(settings) == "public", filled(own.env, available), copied)


def _verifier_image(folder: Path, settings: Settings) -> str | Path | None:
    """The image of a separate verifier, if it has one of its own. Such an image holds the tests."""
    verifier = settings.verifier
    if verifier.environment is not None and verifier.environment.docker_image:
        return image_keys.of_reference(verifier.environment.docker_image)
    return folder / "tests" if verifier.is_separate and (folder / "tests" / "Dockerfile").is_file() else None


def _verifier(
    settings: Settings, agent: WantedBox, own_image: str | Path | None, available: Mapping[str, str]
) -> WantedBox:
    own = settings.verifier.environment or settings.environment
    network, variables = _verifier_network(settings) == "public", filled(own.env, available)
    if own_image is not None:
        return WantedBox(own_image, own, network, variables)
    return WantedBox(agent.image, own, network, variables, agent.copied)


def _with_script(folder: Path, script: str, allowed: Path) -> list[Path] | None:
    """The files of `tests` or `solution` that a box gets, or None if their script is not there."""
    if not (folder / script).is_file():
        return None
    names = files.selected(folder, allowed)
    if Path(script) not in names:
        raise SpecError(f"{files.IGNORE_FILE} leaves out {folder.name}/{script}.")
    return names
