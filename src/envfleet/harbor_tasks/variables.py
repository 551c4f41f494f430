"""`${NAME}` and `${NAME:-default}` in a task.toml, and which of the launcher's variables may fill them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from envfleet.errors import SpecError
from envfleet.harbor_tasks.listing import SETTINGS_FILE, is_task_set, task_folders
from envfleet.harbor_tasks.settings import Settings, read_settings, read_small_text
from envfleet.spec import Spec

# As in Harbor, only a whole value is filled in.
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CREDENTIAL = re.compile(
    r"KEY|(?<!MAX_)(?<!MIN_)(?<!NUM_)(?<!NEW_)TOKEN(?!IZER)|SECRET|PASS|PWD|CRED|AUTH|COOKIE|SESSION|CERT|PRIVATE|SIGN|JWT|BEARER|WEBHOOK|CONNECTION"
    r"|(?:^|_)(?:PAT|PW|DSN|SAS)(?:_|$)|(?:^|_)API$"
    r"|^(?:ENVFLEET|AWS|AZURE|ARM|GOOGLE|GCP|GCLOUD|CLOUDSDK|OCI|SKYPILOT|SKY|RAY|SSH|GPG|VAULT|DOCKER|REGISTRY)_|^KUBE",
    re.IGNORECASE,
)
# A login in an address or among settings, or more letters and digits in a row than a word has.
_CREDENTIAL_VALUE = re.compile(r"://[^/\s]*@|(?:key|token|secret|pass|pwd|sig)\w*\s*=|[a-z0-9]{20}", re.IGNORECASE)
# What is passed on is set for the node's agent too, and these would change how that runs.
_OF_THE_MACHINE = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TMPDIR|TEMP|TMP|ENV|BASH_ENV|IFS|VIRTUAL_ENV|\w*_PROXY"
    r"|(?:PYTHON|LD_|XDG_|UV_|PIP_|CONDA_|CONTAINERS_|BUILDAH_|SSL_)\w*",
    re.IGNORECASE,
)


def variables_to_pass(folder: Path, spec: Spec) -> list[str]:
    """The variables of this process that the folder's tasks ask for and may have, beyond those in the spec.

    Anyone may have written a task, so it gets nothing that looks like a credential unless the spec lists that.
    """
    if not is_task_set(folder):
        return []
    wanted: set[str] = set()
    for task in task_folders(folder).values():
        try:
            if "$" in read_small_text(task / SETTINGS_FILE):
                wanted |= names_in(read_settings(task / SETTINGS_FILE))
        except SpecError:
            continue  # That task is refused when it is played.
    wanted -= {*spec.envs, *spec.secrets}
    return sorted(name for name in wanted if name in os.environ and passes_unlisted(name))


def passes_unlisted(name: str) -> bool:
    """Whether a task may have this variable of this process though the spec does not list it."""
    if not _NAME.fullmatch(name) or _OF_THE_MACHINE.fullmatch(name):
        return False
    return not _CREDENTIAL.search(name) and not _CREDENTIAL_VALUE.search(os.environ.get(name, ""))


def variables_of(spec: Spec) -> dict[str, str]:
    """All that a task's variables may be filled from. `spec` already lists what `variables_to_pass` gave."""
    return spec.envs | {name: os.environ[name] for name in spec.secrets if name in os.environ}


def names_in(settings: Settings) -> set[str]:
    """The names of the launcher's variables that a task asks for."""
    return {found[1] for value in settings.variable_values() if (found := _TEMPLATE.fullmatch(value))}


def withheld(settings: Settings, available: Mapping[str, str]) -> set[str]:
    """The variables that a task asks for and that are set in this process, but are not passed to it."""
    return {name for name in names_in(settings) if name in os.environ and name not in available}


def filled(variables: Mapping[str, str], available: Mapping[str, str]) -> dict[str, str]:
    """A table of a task's variables, with its templates filled in. Raises SpecError for one that cannot be."""
    return {name: _filled(value, available) for name, value in variables.items()}


def _filled(value: str, available: Mapping[str, str]) -> str:
    if not (found := _TEMPLATE.fullmatch(value)):
        return value
    name, default = found.groups()
    if name in available:
        return available[name]
    if default is not None:
        return str(default)
    if _CREDENTIAL.search(name):
        raise SpecError(
            f"It asks for ${{{name}}}, which looks like a credential, and the spec's `secrets` do not list it.",
            hint="List it there if you trust these tasks with it.",
        )
    if _OF_THE_MACHINE.fullmatch(name):
        raise SpecError(
            f"It asks for ${{{name}}}, which describes the launcher's machine and is not passed on.",
            hint="Give it a value under the spec's `envs`.",
        )
    raise SpecError(
        f"It asks for ${{{name}}}, which the fleet was not given.",
        hint="Export it before the launch, or set it under `envs`. One that holds a login must be under `secrets`.",
    )
