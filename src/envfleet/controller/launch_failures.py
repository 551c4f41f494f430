"""What failed launches mean for the next ones. Pure."""

import math
from collections.abc import Sequence

from envfleet import faults
from envfleet.cost.offer import Offer
from envfleet.errors import FleetError, LaunchError

MAX_FAILURES = 5
MAX_FAILURES_AT_START = 3
MAX_BACKOFF = 1800.0
_SOLD_OUT_FOR_BOOTS = 5
# No other machine would fare better.
_LASTING = (
    faults.CREDENTIALS,
    faults.CLOUD_REFUSED,
    faults.BLOCKED,
    faults.EXTRA,
    faults.RESOURCES,
    faults.RESOURCES_REFUSED,
    faults.SANDBOX,
)


def is_shortage(error: FleetError) -> bool:
    """Whether the offer had no machine to give, which is the only reason to move on to another."""
    return faults.of(error) in (faults.CAPACITY, faults.QUOTA)


def of_failed_node(node: str, said: str, reason: str) -> LaunchError:
    """The error for a node that says it has failed to start. Unless its machine is the cause, its build is."""
    text = f"Node {node} failed while starting.\n{said}"
    is_unfit = faults.of(LaunchError(text, reason=reason)) is faults.SANDBOX
    return LaunchError(text, reason="sandbox" if is_unfit else "build")


def rules_out(error: FleetError, tried: Offer, other: Offer) -> bool:
    """Whether a shortage of `tried` is one of `other` too."""
    if faults.of(error) is faults.QUOTA:
        return _quota_of(tried) == _quota_of(other)
    return tried == other


class LaunchFailures:
    """The offers that are sold out, and the launches that have failed otherwise since a node last came up."""

    def __init__(self) -> None:
        self.last_shortage: FleetError | None = None
        self.last_failure: FleetError | None = None
        self._sold_out_since: dict[Offer, float] = {}
        self._failed_at: dict[Offer, float] = {}
        self._count = self._failed_builds = 0
        self._failed_with_no_node = False  # A fleet that has just lost its last node gets one more try.
        self._last = -math.inf

    def note_shortage(self, error: FleetError, offers: Sequence[Offer], now: float) -> None:
        """These offers have no machine to give."""
        self._sold_out_since |= dict.fromkeys(offers, now)
        self.last_shortage = error

    def note_failure(self, error: FleetError, offer: Offer, launched: float, now: float, *, serving: bool) -> None:
        """A node that was launched at this time has failed to start. `serving` says that others serve."""
        self._failed_with_no_node = not serving
        self._failed_at[offer], self.last_failure = now, error
        self._failed_builds += faults.of(error) is faults.BUILD
        if launched >= self._last:  # Launches that fail side by side count once.
            self._count, self._last = self._count + 1, now

    def note_success(self) -> None:
        """A node has come up."""
        self._count = self._failed_builds = 0

    def ends_the_start(self, error: FleetError, others_pending: bool) -> bool:
        """Whether a fleet of which no node has come up yet should give up at once after this failure."""
        if faults.of(error) is faults.BUILD:  # One node of several may only have been unlucky with a download.
            return self._failed_builds > 1 or not others_pending
        return faults.of(error) in _LASTING

    def too_many(self, starting: bool) -> bool:
        """Whether a fleet with no node should launch no more, and give up unless one that is on its way comes up."""
        return self._failed_with_no_node and self._count >= (MAX_FAILURES_AT_START if starting else MAX_FAILURES)

    def may_launch(self, boot: float, now: float) -> bool:
        """The first failure is made up for at once, and each further one after a longer wait."""
        if self._count <= 1:
            return True
        return now >= self._last + min(MAX_BACKOFF, boot / 4 * 2 ** min(self._count - 2, 20))

    def failed_lately(self, now: float) -> set[Offer]:
        """The offers of the launches that have failed within the longest wait."""
        return {offer for offer, at in self._failed_at.items() if now - at <= MAX_BACKOFF}

    def available(self, offers: Sequence[Offer], boot: float | None, now: float) -> list[Offer]:
        """The offers that are worth trying. With no `boot` time, one that was sold out is never tried again."""
        long_ago = -math.inf if boot is None else now - _SOLD_OUT_FOR_BOOTS * boot
        return [offer for offer in offers if self._sold_out_since.get(offer, -math.inf) <= long_ago]


def _quota_of(offer: Offer) -> tuple[str, str, bool]:
    return offer.cloud, offer.whole_region, offer.spot
