"""`envfleet render`: a spec as a file for plain `sky launch`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from envfleet.controller.providers.skypilot.recipes import rendered
from envfleet.spec import Spec
from envfleet.specfile import load_spec


def arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("file", metavar="FILE", help="a fleet.yaml")


def main(args: Namespace) -> None:
    """Print the file, and on standard error the settings that it cannot keep."""
    spec = load_spec(args.file, check_folder=True)
    sys.stdout.write(rendered(spec))
    for caveat in _caveats(spec):
        print(f"note: {caveat}", file=sys.stderr)


def _caveats(spec: Spec) -> Iterator[str]:
    """What `envfleet up` would do and plain SkyPilot will not."""
    if spec.budget.total:
        yield "budget.total needs a controller, so only idle_timeout and max_lifetime bound this cluster."
    if spec.nodes.min != spec.nodes.max:
        yield f"scaling needs a controller, so this cluster stays at {max(spec.nodes.min, 1)} node(s)."
    if isinstance(spec.resources, list) and len(spec.resources) > 1:
        yield "a cluster is in one place, so every node gets the cheapest entry of `resources`."
    if private := [path.name for path in sorted(spec.env.glob(".env*")) if path.is_file()]:
        yield f"SkyPilot uploads {', '.join(private)} unless the folder's own .gitignore or .skyignore lists it."
