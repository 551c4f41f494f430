"""On PYTHONPATH, ahead of ../inject, this puts the slow cloud in SkyPilot's place in every envfleet process."""

import sys

if {"envfleet", "envfleet.controller"} & set(sys.orig_argv):
    from envfleet.controller.providers import PROVIDERS

    PROVIDERS["skypilot"] = "slow_cloud:SlowCloud"
