"""On PYTHONPATH, this puts the chaos run's provider in the local one's place in every envfleet process."""

import sys

if {"envfleet", "envfleet.controller"} & set(sys.orig_argv):
    from envfleet.controller.providers import PROVIDERS

    PROVIDERS["local"] = "chaos_provider:ChaosProvider"
