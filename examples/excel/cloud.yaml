name: excel-cloud
env: ./env
provider: skypilot
nodes: {min: 1, max: 5}
servers_per_node: 20
resources: {infra: aws, cpus: 8+, memory: 32+, use_spot: true}  # or gcp, azure, or a region: aws/us-east-1
budget: {total: 20, hourly: 3}
idle_timeout: 30m
max_lifetime: 24h
recovery: snapshot  # not replay: the model's code may print times or addresses, which do not repeat
sandbox: required
network: false
