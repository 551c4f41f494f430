"""What a snapshot is a list of. Nodes make entries and put them back, and a balancer only keeps them."""

from blake3 import blake3
from msgspec import Struct

CHUNK = 2**20  # Content is cut into chunks of this size, each known by its digest.
ZEROS = blake3(bytes(CHUNK)).digest()  # This chunk never travels, and comes back as a hole.
BATCH_BYTES = 4 * CHUNK  # Of content in one message.
BATCH_ENTRIES = 1000


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """A file, a folder, a link or the like. Its `path` begins with the name of one of its box's saved folders.

    `mode` includes its type, and `mtime` is in nanoseconds. Entries with the same `inode`, if not 0, are one file.
    """

    path: bytes
    mode: int
    mtime: int = 0
    owner: tuple[int, int] | None = None
    size: int = 0
    chunks: tuple[bytes, ...] = ()
    link_target: bytes = b""
    inode: int = 0
    attributes: dict[bytes, bytes] | None = None  # Extended ones.

    def size_of(self, index: int) -> int:
        """The bytes in one of its chunks."""
        return min(CHUNK, self.size - index * CHUNK)


class ChunkPlace(Struct, array_like=True, gc=False):
    """One chunk of the entry with this path."""

    path: bytes
    index: int


class KeptReply(Struct, array_like=True):
    """The reply to a finished request with this key. With no `body`, it is known only that the request has run."""

    key: str
    ok: bool
    body: bytes | None


MAX_KEPT_REPLIES = 64  # Those of a rollout's latest requests.
MAX_KEPT_REPLY = 256 * 2**10
