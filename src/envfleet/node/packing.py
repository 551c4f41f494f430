"""How much memory a node has for more rollouts, going by what its rollouts have been seen to use. Pure."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from envfleet.isolation.machine import Supply
from envfleet.node.shortage import reserve
from envfleet.wire import room as rooms
from envfleet.wire.messages import Needs, Room

GUESS_HALF_LIFE = 5.0  # Seconds for which a size of rollout has been watched.
MAX_ENDED = 256  # The ended rollouts that are remembered.
MAX_SIZES = 64
_NEARLY_FULL = 1.5  # Reserves.


@dataclass
class _Use:
    """What one rollout has been seen to use. Its size is the memory that it `asked` for, or 0."""

    asked: int
    now: int = 0
    peak: int = 0
    seconds: float = 0.0


class Packing:
    """A rollout counts as the larger of what it uses now, and the mean peak of those of its size.

    Rollouts mostly idle and then grow together, as when a group runs its tests, so their present use would be too
    little. Until a size has been watched for a while, a guess stands in for that mean.
    """

    def __init__(self, cpus: int, memory: Supply) -> None:
        self.fits: int | None = None  # How many rollouts like its latest ones the memory holds, unless those are light.
        self._cpus, self._most_memory = cpus, int(memory.total - reserve("memory", memory))
        self._open: dict[str, _Use] = {}
        self._ended: deque[_Use] = deque(maxlen=MAX_ENDED)
        self._watched: OrderedDict[int, float] = OrderedDict()  # Seconds by size, with the latest last.
        self._expected: dict[int, int] = {}
        self._free, self._nearly_full = 0, False
        self.observe(0, memory, {}, [])

    def room(self, empty: bool, shared: bool = False) -> Room:
        """What the node can take now. It is `empty` if it holds no rollout.

        Where servers are `shared`, their memory says little of what one more rollout would add.
        """
        return Room(self._free, empty, self._expected, self._cpus, self._most_memory, self._nearly_full and not shared)

    def admit(self, rollout: str, needs: Needs) -> None:
        """Count a new rollout."""
        if rooms.is_counted_ahead(needs):
            use = self._open[rollout] = _Use(needs.memory)
            self._free -= self._counted(use)

    def release(self, rollout: str) -> None:
        """A rollout's processes are gone."""
        if (use := self._open.pop(rollout, None)) is not None:
            self._free += self._counted(use)
            self._ended.append(use)  # Even one that was too quick to be measured, so that older ones are forgotten.

    def observe(self, seconds: float, memory: Supply, used: Mapping[str, int], light: Sequence[int]) -> None:
        """Let time pass, and take in the bytes `used` by the rollouts that it counts, and by each `light` one."""
        for rollout, use in self._open.items():
            use.now = used.get(rollout, use.now)
            use.peak, use.seconds = max(use.peak, use.now), use.seconds + seconds
        for size in {use.asked for use in self._open.values()}:
            self._watched[size] = self._watched.pop(size, 0.0) + seconds
        while len(self._watched) > MAX_SIZES:
            self._watched.popitem(last=False)
        peaks = _mean_peaks([*self._open.values(), *self._ended])
        self._expected = {size: max(peaks.get(size, 0), _guess(size, took)) for size, took in self._watched.items()}
        held = sum(use.now for use in self._open.values()) + sum(light)
        usable = _usable(memory, held) - sum(light)
        self._free = usable - sum(map(self._counted, self._open.values()))
        # Other programs' use alone must not hold back rollouts that need next to nothing.
        self._nearly_full = memory.free < min(_NEARLY_FULL * reserve("memory", memory), held)
        # Without the guess, or every burst would look like a need for more nodes.
        if measured := sum(max(use.now, peaks.get(use.asked, 0)) for use in self._open.values()):
            asked = sum(use.asked for use in self._open.values()) // len(self._open)
            self.fits = len(light) + _how_many_fit(usable, asked, measured / len(self._open))
        elif self._open or light:
            self.fits = None

    def counts(self, rollout: str) -> bool:
        """Whether this rollout is counted ahead, and is not a light one."""
        return rollout in self._open

    def needs_of(self, rollout: str) -> Needs:
        """The room that a copy of this rollout needs."""
        return Needs(memory=self._open[rollout].asked) if rollout in self._open else rooms.NO_NEEDS

    def _counted(self, use: _Use) -> int:
        return max(use.now, self._expected.get(use.asked, rooms.first_guess(use.asked)))


def _how_many_fit(usable: int, asked: int, each: float) -> int:
    """How many rollouts that count as `each` are admitted one after another, when the last needs `asked` free."""
    return max(int((usable - max(asked, each)) // each) + 1, 1)


def _usable(memory: Supply, held: int) -> int:
    """The bytes that rollouts which now hold `held` may be counted at together.

    The headroom is what keeps a node out of pressure. Where other programs have taken that, a little is still used.
    """
    theirs = memory.free + held
    return int(max(theirs - 2 * reserve("memory", memory), theirs / 4))


def _guess(size: int, watched: float) -> int:
    return int(rooms.first_guess(size) * 0.5 ** (watched / GUESS_HALF_LIFE))


def _mean_peaks(uses: Iterable[_Use]) -> dict[int, int]:
    """By size. Each rollout weighs by its age, so that a burst of new ones does not make the others seem small."""
    by_size: defaultdict[int, list[_Use]] = defaultdict(list)
    for use in uses:
        if use.peak and use.seconds:
            by_size[use.asked].append(use)
    return {
        size: round(sum(use.peak * use.seconds for use in alike) / sum(use.seconds for use in alike))
        for size, alike in by_size.items()
    }
