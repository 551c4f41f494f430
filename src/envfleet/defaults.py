"""Defaults that several parts of envfleet share."""

SLOT_WAIT = 600.0  # Seconds that a rollout waits for a slot.
