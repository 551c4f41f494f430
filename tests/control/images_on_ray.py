"""Run by test_ray.py as `on_ray.py` is. Its argument is the tar file of a BusyBox."""

import json
import sys
from pathlib import Path

from on_ray import HEAD, free_cpus, play, start_cluster

import envfleet
from images import bases
from support import cli, until, write_files


def main():
    start_cluster()
    with bases.Registry("registry", port=5000) as registry:
        base = registry.push("busybox", sys.argv[1])
        spec = {"name": "onray", "image": "./box", "provider": "ray", "nodes": 2, "servers_per_node": 1}
        files = {
            "fleet.yaml": json.dumps(spec),
            "box/Dockerfile": f"FROM {base}\nCOPY note /",
            "box/note": str(Path.cwd()),
        }
        write_files(Path.cwd(), files)
        cli("up", "fleet.yaml")
        with envfleet.sync.connect("onray") as fleet, fleet.rollout() as first, fleet.rollout() as second:
            assert first.node != second.node
            for rollout in (first, second):
                assert rollout.exec("id -u; cat /note").stdout == f"0\n{Path.cwd()}"
                connecting = rollout.exec(f"nc -w 5 {HEAD} 6379 </dev/null")
                assert "refused" in connecting.stderr, connecting
        assert registry.pulls("busybox") == 1, registry.log.read_text()
    cli("down", "onray")
    until(lambda: free_cpus() == 4)


play(main)
