#!/bin/sh
server.pl &
exec "$@"
