#!/bin/bash
if jq --version && [ "$(cat /app/total.txt)" = 100 ]; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
