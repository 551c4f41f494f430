#!/bin/bash
cd /home/ada/keys
found=$(stat -c '%U %a' mail.key web.key README | xargs)
echo "Owners and modes: $found"
if [ "$found" = "ada 600 ada 600 ada 644" ]; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
