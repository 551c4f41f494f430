# A fleet of pods behind one Service.
# Run it from the root of the checkout. docs/recipes.md says more.
#
#   export ENVFLEET_SECRET=$(openssl rand -hex 32)
#   sky launch -d -c kubernetes sky/kubernetes.yaml --secret ENVFLEET_SECRET \
#     --config aws.remote_identity=NO_UPLOAD --config gcp.remote_identity=NO_UPLOAD
#   sky status --endpoint 8443 kubernetes
#
# Any node serves the whole fleet: envfleet.connect("https://ADDRESS:8443", secret=...).
# Edit the values below, or pass --num-nodes M, --env SERVERS_PER_NODE=K and --workdir ENVIRONMENT_FOLDER.

name: kubernetes
num_nodes: 2
# The machines. Keep `autostop`, which ends them once the work is over.
resources:
  cpus: 4+
  infra: kubernetes
  ports: 8443
  autostop: {idle_minutes: 1, down: true, wait_for: jobs}
# What the rollouts' sandbox needs. If the cluster refuses the pods, delete `config`.
config:
  kubernetes:
    pod_config: {spec: {containers: [{securityContext: {capabilities: {add: [SYS_ADMIN, NET_ADMIN, SYS_PTRACE]}, seccompProfile: {type: Unconfined}, appArmorProfile: {type: Unconfined}}, volumeMounts: [{name: envfleet, mountPath: /var/lib/envfleet}]}], volumes: [{name: envfleet, emptyDir: {}}]}}
# Your folder.
workdir: sky/counter
envs:
  # Rollouts at once on each node.
  SERVERS_PER_NODE: '4'
  # A fleet.yaml, for every other setting. Times are in seconds, or as in 30m.
  ENVFLEET_SPEC: |
    name: kubernetes
    env: .
    idle_timeout: 1800.0
    max_lifetime: 86400.0
secrets:
  ENVFLEET_SECRET: null
# The rest installs and runs envfleet, and needs no editing.
file_mounts:
  ~/envfleet/package: src/envfleet
  ~/envfleet/pyproject.toml: pyproject.toml
setup: $(command -v python3 || cat ~/.sky/python_path) -I ~/envfleet/package/skynode/main.py setup --requirement ~/envfleet/pyproject.toml
run: $(command -v python3 || cat ~/.sky/python_path) -I ~/envfleet/package/skynode/main.py serve
