"""Machines rented through SkyPilot, which runs in a process of its own and is never imported here."""
