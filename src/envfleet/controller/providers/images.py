"""What a launch must know and pass on for a fleet whose rollouts have images."""

import logging
import os

from envfleet import harbor_tasks
from envfleet.errors import SpecError
from envfleet.images import credentials
from envfleet.spec import Spec

_log = logging.getLogger("envfleet")


def are_needed(spec: Spec) -> bool:
    """Whether the fleet is of no use on a node that cannot run images."""
    return bool(spec.image) or harbor_tasks.is_task_set(spec.env)


def are_expected(spec: Spec) -> bool:
    """Whether it needs images, or is the plain sandbox service, whose rollouts may each name one."""
    return are_needed(spec) or spec.is_shell_service()


def check_spec(spec: Spec) -> None:
    """Raise if the spec's own keys rule out the images or the Harbor tasks that it names."""
    if spec.provider in ("skypilot", "ray"):
        check_network_on_cluster(spec)
    if spec.rollouts_per_server > 1 and harbor_tasks.is_task_set(spec.env):
        raise SpecError(
            "Each rollout of a Harbor task has its own box, so `rollouts_per_server` must be 1.",
            hint="Raise `servers_per_node` instead.",
        )


def check_network_on_cluster(spec: Spec) -> None:
    """Raise if image boxes would have the network of a SkyPilot or Ray node, which such a node refuses."""
    if spec.network == "host" and are_needed(spec):
        raise SpecError(
            "With `network: host` an image box could send jobs to the cluster that runs its node.",
            hint="Remove `network: host`. List in `node_ports` what rollouts must reach on their node.",
        )


def with_task_variables(spec: Spec) -> Spec:
    """The spec, with the variables that its Harbor tasks take from this process added to its `secrets`."""
    if not harbor_tasks.is_task_set(spec.env):
        return spec
    added = sorted(set(harbor_tasks.variables_to_pass(spec.env, spec)) - set(spec.secrets))
    if added:
        _log.warning("The tasks ask for these variables, which are passed on as secrets: %s.", ", ".join(added))
    return spec.model_copy(update={"secrets": [*spec.secrets, *added]})


def secrets_for_nodes(spec: Spec) -> dict[str, str]:
    """The variables that a node elsewhere is sent in private: the spec's `secrets`, and logins to registries.

    A fleet that is not expected to use images gets only logins that the user has put in the variable. Blocking.
    """
    secrets = {name: os.environ[name] for name in spec.secrets}
    if (credentials.AUTH_VARIABLE in os.environ or are_expected(spec)) and (logins := credentials.launcher_auth()):
        secrets[credentials.AUTH_VARIABLE] = logins
    return secrets
