name: harbor
env: ./tasks
nodes: 2
servers_per_node: 4
images:
  # The tasks' base image is made from Debian's packages, so no registry is needed. A node with no apt pulls it instead.
  mirrors:
    debian:bookworm-slim: deb http://deb.debian.org/debian bookworm main
