"""The variables that an image box's commands start with. Pure."""

from collections.abc import Mapping

from envfleet.runtimes.image.plan import BoxPlan
from envfleet.runtimes.image.system_files import HOSTNAME
from envfleet.shell.programs import SYSTEM_FOLDERS


def of_box(image: Mapping[str, str], plan: BoxPlan) -> dict[str, str]:
    """Docker's defaults, under the image's variables, under the rollout's."""
    defaults = {"PATH": ":".join(SYSTEM_FOLDERS), "HOSTNAME": HOSTNAME}
    return {**defaults, **image, **plan.variables}
