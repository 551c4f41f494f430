name: coding
env: ./env
servers_per_node: 6
network: false
recovery: snapshot  # not replay: a test run prints its time, which does not repeat
