"""Logins for registries, from where Docker and Podman keep them."""

import json
import os
from pathlib import Path

from envfleet.errors import SpecError

AUTH_VARIABLE = "ENVFLEET_REGISTRY_AUTH"
_KEPT = ("auth", "identitytoken")
_withheld: dict[str, str] = {}


def withhold_from_children() -> None:
    """Take AUTH_VARIABLE out of this process's variables, which a setup.sh inherits. `logins` still gives it."""
    if AUTH_VARIABLE in os.environ:
        _withheld[AUTH_VARIABLE] = os.environ.pop(AUTH_VARIABLE)


def launcher_auth() -> str:
    """This machine's logins as the value of AUTH_VARIABLE, or "" if it has none. Raises SpecError."""
    found = logins()
    return json.dumps(found, separators=(",", ":")) if found else ""


def login_files() -> list[Path]:
    """The user's files of logins, which need not exist. Only the first is read."""
    docker = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    return [Path(file) for file in (os.environ.get("REGISTRY_AUTH_FILE"), os.path.join(docker, "config.json")) if file]


def logins() -> dict[str, dict[str, str]]:
    """The `auths` of a Docker config: those in AUTH_VARIABLE, or else in the user's file. Raises SpecError."""
    if text := os.environ.get(AUTH_VARIABLE) or _withheld.get(AUTH_VARIABLE):
        return _parse(text, AUTH_VARIABLE, is_whole_config=False)
    file = login_files()[0]
    try:
        text = file.read_text(errors="replace")
    except OSError:
        return {}
    return _parse(text, str(file), is_whole_config=True) if text.strip() else {}


def _parse(text: str, source: str, *, is_whole_config: bool) -> dict[str, dict[str, str]]:
    """Entries with no secret are left out: they stand for a credential helper, which nodes lack."""
    try:
        data = json.loads(text)
        entries = data.get("auths", {} if is_whole_config else data) or {}
        found = {name: {key: str(entry[key]) for key in _KEPT if entry.get(key)} for name, entry in entries.items()}
    except (ValueError, AttributeError):
        # The cause is not shown, since it may quote a secret.
        raise SpecError(
            f"{source} does not hold logins for registries.",
            hint='Write it like {"auths": {"ghcr.io": {"auth": "USER:PASSWORD in base64"}}}.',
        ) from None
    return {name: entry for name, entry in found.items() if entry}
