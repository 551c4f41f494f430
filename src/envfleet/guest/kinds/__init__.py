"""Environments written for other frameworks, run unchanged. A module named for a kind has `load(folder) -> Kind`."""
