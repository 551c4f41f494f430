"""Two Ray tasks play one Harbor task, which needs a variable that Ray was started without."""

import json
import os
import sys
import tempfile

import ray

from envfleet.adapters.ray import share


@ray.remote
def play(fleet, command):
    fleet.init_rollout_sync(command, name="good")
    fleet.run_tool_sync(command, "bash", command=command)
    return fleet.compute_reward_sync(command, "", None)


# Ray's socket paths must be short.
with tempfile.TemporaryDirectory(dir="/tmp") as short:
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20, _temp_dir=short)
    try:
        os.environ["HARBOR_TARGET"] = "/done"
        fleet = share(sys.argv[1])
        print(json.dumps(ray.get([play.remote(fleet, command) for command in ("touch $TARGET", "true")])))
        fleet.shutdown_sync()
    finally:
        ray.shutdown()
