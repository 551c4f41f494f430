#!/bin/bash
set -e
apt-get update
apt-get install -y --no-install-recommends jq
jq 'map(.amount) | add' orders.json > total.txt
