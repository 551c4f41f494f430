"""A module that is imported only in the middle of a rollout."""

NOTES = []
