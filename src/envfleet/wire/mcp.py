"""The facts of the Model Context Protocol that hold for envfleet both as its client and as its server."""

from envfleet.version import __version__

HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_REVISIONS = ("2026-07-28",)
META_PREFIX = "io.modelcontextprotocol/"
IMPLEMENTATION = {"name": "envfleet", "version": __version__}

# The codes of errors.
NOT_JSON = -32700
BAD_REQUEST = -32600
NO_SUCH_METHOD = -32601
BAD_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
BAD_REVISION = -32022
