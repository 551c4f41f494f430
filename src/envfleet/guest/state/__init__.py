"""Saves and restores what a class environment holds in memory. Only a fleet that takes snapshots loads this."""
