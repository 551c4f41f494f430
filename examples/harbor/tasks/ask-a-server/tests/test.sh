#!/bin/bash
exec 3<> /dev/tcp/127.0.0.1/7000
echo code >&3
read -r code <&3
if [ -n "$code" ] && [ "$(cat /app/code.txt)" = "$code" ]; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
