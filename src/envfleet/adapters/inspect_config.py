"""The box that an Inspect task asks for, by a Dockerfile, an image's reference or a compose file of one service."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import ComposeConfig, is_dockerfile

from envfleet.adapters.sandbox_box import BoxSettings
from envfleet.errors import SpecError

DEFAULT_IMAGE = "python:3.12-bookworm"  # As in Inspect's Docker sandbox.
_APPLIED = {"image", "build", "environment", "working_dir", "user", "network_mode", "cpus", "mem_limit", "deploy"}
# These change nothing that a sample's commands rely on.
_PASSED_OVER = {
    *("init", "tty", "stdin_open", "restart", "stop_grace_period", "pull_policy", "platform"),
    *("expose", "mem_reservation", "memswap_limit", "shm_size"),
}
# A command that only keeps its container running. A box needs none.
_IDLE = re.compile(r"((\S*/)?(ba)?sh -c )?['\"]?(tail -[fF] /dev/null|sleep (inf|infinity|\d+d?))['\"]?|(\S*/)?(ba)?sh")
_VARIABLE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[^}]*)\})")
_BRACED = re.compile(r"(?P<name>[A-Za-z_]\w*)(?:(?P<colon>:?)-(?P<default>[^$]*))?")
_USE_DOCKER = "Take it out, or run this task with Inspect's Docker sandbox."


@dataclass(frozen=True)
class Service:
    """A sample's box, by the name that Inspect knows it by, with the folder and the user of its commands."""

    box: BoxSettings
    name: str = "default"
    workdir: str = ""
    user: str = ""


def service_of(config: object, metadata: Mapping[str, Any]) -> Service:
    """What a task's sandbox config asks for. As with Docker, only a compose file gives a network. Raises SpecError."""
    variables = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
    if isinstance(config, ComposeConfig):
        return _of_compose(config.model_dump(by_alias=True, exclude_none=True), Path.cwd(), os.environ)
    if not isinstance(config, str | None):
        hint = "Give a Dockerfile, a compose file, a ComposeConfig or an image's reference."
        raise SpecError(f"The sandbox's config is of type {type(config).__name__}.", hint=hint)
    if config and config.lower().endswith((".yaml", ".yml")):
        return _of_compose(_read(Path(config)), Path(config).parent, {**os.environ, **variables})
    if config and is_dockerfile(config):
        return Service(BoxSettings(_build_folder(Path(config).parent, Path(config).name), network=False))
    return Service(BoxSettings(config or DEFAULT_IMAGE, network=False))


def _read(file: Path) -> Any:
    try:
        return yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SpecError(f"The compose file {file} cannot be read: {error}.") from None


def _of_compose(compose: Any, folder: Path, variables: Mapping[str, str]) -> Service:
    services = compose.get("services") if isinstance(compose, dict) else None
    if not isinstance(services, dict) or len(services) != 1:
        count = len(services) if isinstance(services, dict) else 0
        raise SpecError(f"The compose file has {count} services.", hint="A fleet runs samples of one container.")
    ((name, keys),) = _filled(services, variables).items()
    try:
        return _of_service(str(name), keys, folder, variables)
    except (AttributeError, TypeError, ValueError) as error:
        raise SpecError(f"The compose service {name!r} is malformed: {error}.") from None


def _of_service(name: str, keys: dict[str, Any], folder: Path, variables: Mapping[str, str]) -> Service:
    resources = keys.get("deploy", {}).get("resources", {})
    if unsupported := _unsupported(keys, resources):
        raise SpecError(f"A fleet cannot apply {', '.join(unsupported)} of the service {name!r}.", hint=_USE_DOCKER)
    limits = resources.get("limits", {})
    cpus = keys.get("cpus", limits.get("cpus"))
    box = BoxSettings(
        _image(keys, folder),
        cpus=float(cpus or 0) or None,
        memory=keys.get("mem_limit", limits.get("memory")),
        network=keys.get("network_mode") != "none",
        variables=_environment(keys.get("environment") or {}, variables),
    )
    return Service(box, name, keys.get("working_dir", ""), str(keys.get("user", "")))


def _unsupported(keys: dict[str, Any], resources: dict[str, Any]) -> list[str]:
    found = [key for key in keys if key not in {*_APPLIED, *_PASSED_OVER, "command"} and not key.startswith("x-")]
    command = keys.get("command")
    if command and not _IDLE.fullmatch(command if isinstance(command, str) else " ".join(command)):
        found.append("command")
    if keys.get("network_mode") not in (None, "none", "bridge"):
        found.append("network_mode")
    if resources.get("reservations", {}).get("devices"):
        found.append("deploy.resources.reservations.devices")
    if isinstance(keys.get("build"), dict):
        found += [f"build.{key}" for key in keys["build"] if key not in ("context", "dockerfile")]
    return [f"`{key}`" for key in found]


def _image(keys: dict[str, Any], folder: Path) -> str | Path:
    build = keys.get("build")
    if isinstance(build, dict):
        return _build_folder(folder / build.get("context", "."), build.get("dockerfile", "Dockerfile"))
    if build is not None:
        return _build_folder(folder / build, "Dockerfile")
    if not keys.get("image"):
        raise ValueError("it has neither `image` nor `build`")
    return str(keys["image"])


def _build_folder(context: Path, dockerfile: str) -> Path:
    if os.path.abspath(context / dockerfile) != os.path.abspath(context / "Dockerfile"):
        hint = "Name it Dockerfile, and put it at the top of its build folder."
        raise SpecError(f"A fleet cannot build from {context / dockerfile}.", hint=hint)
    return context.absolute()


def _environment(listed: list[str] | dict[str, Any], variables: Mapping[str, str]) -> dict[str, str]:
    """As in Compose, a name with no value takes the caller's, and is left out if the caller has none."""
    if isinstance(listed, list):
        listed = {name: value if equals else None for name, equals, value in (each.partition("=") for each in listed)}
    values = {name: variables.get(name) if value is None else value for name, value in listed.items()}
    return {name: _as_text(value) for name, value in values.items() if value is not None}


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _filled(value: Any, variables: Mapping[str, str]) -> Any:
    """A compose file's value, with `$NAME`, `${NAME}`, `${NAME:-default}`, `${NAME-default}` and `$$` replaced."""

    def replacement(found: re.Match[str]) -> str:
        if found["dollar"]:
            return "$"
        if (parts := _BRACED.fullmatch(found["bare"] or found["braced"])) is None:
            raise SpecError(f"A fleet cannot fill in {found[0]!r}.", hint="Write ${NAME} or ${NAME:-default}.")
        known = variables.get(parts["name"])
        return (parts["default"] or "") if known is None or (parts["colon"] and not known) else known

    if isinstance(value, dict):
        return {key: _filled(member, variables) for key, member in value.items()}
    if isinstance(value, list):
        return [_filled(member, variables) for member in value]
    return _VARIABLE.sub(replacement, value) if isinstance(value, str) else value
