"""A node's slots, and how long each may stay unused. Pure: time is passed in."""

MAX_STEP = 2.0


class Leases:
    """A slot is free, held, or leaving: released, with its processes and files not yet gone."""

    def __init__(self) -> None:
        self.held: dict[str, float] = {}
        self.leaving: set[str] = set()
        self._now = 0.0

    @property
    def busy(self) -> int:
        """How many slots are not free."""
        return len(self.held) + len(self.leaving)

    def grant(self, rollout: str, slots: int) -> bool:
        """Give a rollout one of `slots`, and say whether there was one."""
        if self.busy >= slots or rollout in self.held or rollout in self.leaving:
            return False
        self.held[rollout] = self._now
        return True

    def touch(self, rollout: str) -> None:
        """Renew a lease."""
        if rollout in self.held:
            self.held[rollout] = self._now

    def release(self, rollout: str) -> None:
        """A rollout has ended. Its slot is leaving."""
        if self.held.pop(rollout, None) is not None:
            self.leaving.add(rollout)

    def cleaned(self, rollout: str) -> None:
        """A leaving slot is free again."""
        self.leaving.discard(rollout)

    def advance(self, seconds: float, timeout: float) -> list[str]:
        """Let time pass, and give the leases that have run out. A long gap counts as a short one, since a stalled
        node heard no renewals.
        """
        before = self._now
        self._now += min(seconds, MAX_STEP, timeout / 4)
        # A touch is stamped with the start of its step, so only whole steps after that are counted against it.
        return [rollout for rollout, touched in self.held.items() if before - touched >= timeout]
