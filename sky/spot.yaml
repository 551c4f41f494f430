# A fleet on the cheapest spot machines. Rollouts outlive a node that is taken back, which is not replaced.
# Run it from the root of the checkout. docs/recipes.md says more.
#
#   export ENVFLEET_SECRET=$(openssl rand -hex 32)
#   sky launch -d -c spot sky/spot.yaml --secret ENVFLEET_SECRET \
#     --config aws.remote_identity=NO_UPLOAD --config gcp.remote_identity=NO_UPLOAD
#   envfleet balancer --port 8700 $(awk '/HostName/ {print "--node=https://" $2 ":8443"}' ~/.sky/generated/ssh/spot)
#
# Run that balancer beside the trainer, since it keeps the snapshots: envfleet.connect("http://127.0.0.1:8700").
# Edit the values below, or pass --num-nodes M, --env SERVERS_PER_NODE=K and --workdir ENVIRONMENT_FOLDER.

name: spot
num_nodes: 2
# The machines. Keep `autostop`, which ends them once the work is over.
resources:
  cpus: 4+
  use_spot: true
  disk_size: 64
  ports: 8443
  autostop: {idle_minutes: 1, down: true, wait_for: jobs}
  any_of:
  - {infra: aws}
  - {infra: gcp}
  - {infra: azure}
# Your folder.
workdir: sky/counter
envs:
  # Rollouts at once on each node.
  SERVERS_PER_NODE: '4'
  # A fleet.yaml, for every other setting. Times are in seconds, or as in 30m.
  ENVFLEET_SPEC: |
    name: spot
    recovery: snapshot
    env: .
    idle_timeout: 1800.0
    max_lifetime: 86400.0
  # 1 with `use_spot`, to drain on the cloud's notice.
  ENVFLEET_SPOT: '1'
  # Repeat here any port that you add to `ports`, since a node drops all else.
  ENVFLEET_PORTS: ''
secrets:
  ENVFLEET_SECRET: null
# The rest installs and runs envfleet, and needs no editing.
file_mounts:
  ~/envfleet/package: src/envfleet
  ~/envfleet/pyproject.toml: pyproject.toml
setup: $(command -v python3 || cat ~/.sky/python_path) -I ~/envfleet/package/skynode/main.py setup --requirement ~/envfleet/pyproject.toml
run: $(command -v python3 || cat ~/.sky/python_path) -I ~/envfleet/package/skynode/main.py serve
