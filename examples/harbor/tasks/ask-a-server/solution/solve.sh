#!/bin/bash
exec 3<> /dev/tcp/127.0.0.1/7000
echo code >&3
head -n 1 <&3 > /app/code.txt
