"""Builds a folder once for each line of its input, and says whether its earlier builds' services were replaced."""

import asyncio
import json
import sys
from pathlib import Path

from envfleet import LaunchError
from envfleet.runtimes import build

builds = []
for _ in sys.stdin:
    try:
        builds.append(asyncio.run(build.build(Path(sys.argv[1]), build.Needs(), {}, fleet=sys.argv[2])))
        print(json.dumps({"replaced": [each.services_replaced() for each in builds]}), flush=True)
    except LaunchError as error:
        print(json.dumps({"error": error.message}), flush=True)
