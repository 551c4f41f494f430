#!/bin/bash
answer() (
    exec 3<> /dev/tcp/127.0.0.1/8000
    echo "$1" >&3
    timeout 10 head -n 1 <&3
)

if [ "$(answer hello)" = HELLO ] && [ "$(answer "box $$")" = "BOX $$" ]; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
