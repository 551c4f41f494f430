"""The ways to get nodes. Each is imported only when a spec names it."""

import pkgutil
from pathlib import Path

from envfleet.controller.providers.base import Provider
from envfleet.spec import Spec

PROVIDERS = {
    "local": f"{__name__}.local:LocalProvider",
    "skypilot": f"{__name__}.skypilot.provider:SkyProvider",
    "ray": f"{__name__}.ray.provider:RayProvider",
    "attach": f"{__name__}.attach:AttachProvider",
}


def provider_for(spec: Spec, secret: str, folder: Path) -> Provider:
    """A new provider of the kind that the spec names."""
    kind: type[Provider] = pkgutil.resolve_name(PROVIDERS[spec.provider])
    return kind(spec, secret, folder)
