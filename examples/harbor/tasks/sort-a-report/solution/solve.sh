#!/bin/bash
sort -k2,2nr visits.txt | head -n 3 | cut -d ' ' -f 1 > top.txt
