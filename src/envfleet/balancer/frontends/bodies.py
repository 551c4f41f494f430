"""The bodies of the plain HTTP API. Requests are checked against these, and the OpenAPI document is made of them."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from envfleet.balancer.router import DEFAULT_WAIT
from envfleet.wire.protocol import ROLLOUT_ID

ID_PATTERN = f"^{ROLLOUT_ID.pattern}$"
_WEEK = 7 * 86400

Id = Annotated[str, Meta(pattern=ID_PATTERN)]
Timeout = Annotated[float, Meta(gt=0, le=_WEEK, description="Seconds. The default is the fleet's call_timeout.")]
Scores = dict[str, float]


class _Request(Struct, forbid_unknown_fields=True):
    pass


class Nothing(_Request):
    pass


class Open(_Request):
    task: Annotated[Any, Meta(description="Given to the environment's setup.")] = None
    wait: Annotated[float, Meta(ge=0, le=_WEEK, description="Seconds to wait for a free slot.")] = DEFAULT_WAIT


class Call(_Request):
    tool: str
    args: dict[str, Any] = {}
    timeout: Timeout | None = None


class Reward(_Request):
    completion: Any = None
    ground_truth: Any = None
    extra: dict[str, Any] = {}
    timeout: Timeout | None = None


class GroupReward(_Request):
    rollouts: Annotated[list[Id], Meta(min_length=1)]
    completions: list[Any]
    ground_truths: list[Any]
    extra: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if not len(self.rollouts) == len(self.completions) == len(self.ground_truths):
            raise ValueError("rollouts, completions and ground_truths must be equally long")


class Opened(Struct):
    id: Id
    node: str
    token: Annotated[str, Meta(description="Opens this rollout and nothing else.")]
    mcp_path: Annotated[str, Meta(description="This rollout's MCP endpoint, under the fleet's address.")]
    lease_timeout: Annotated[float, Meta(description="The rollout ends after this many seconds with no request.")]
    observation: Annotated[Any, Meta(description="What setup returned. A fork has none.")] = None


class Result(Struct):
    text: Annotated[str, Meta(description="The text blocks of `content`, a line apart.")]
    content: Annotated[list[dict[str, Any]], Meta(description="MCP content blocks.")]
    is_error: Annotated[bool, Meta(description="The tool failed, is unknown, or was given bad arguments.")]
    done: bool
    structured: Any
    queued: float
    running: float


class Scored(Struct):
    scores: Scores
    logs: list[str]


class GroupScored(Struct):
    scores: list[Scores]
    logs: dict[str, list[str]]


class Tool(Struct):
    name: str
    description: str
    input_schema: dict[str, Any]


class Tools(Struct):
    tools: list[Tool]
    system_prompt: str


class Node(Struct):
    id: str
    state: Literal["connecting", "starting", "ready", "draining", "unreachable", "failed"]
    slots: int
    busy: int


class Status(Struct):
    """Other fields may be present."""

    name: str
    url: str
    slots: int
    busy: int
    waiting: int
    nodes: list[Node]


class RecordedCall(Struct):
    tool: str
    text: str
    is_error: bool


class Record(Struct):
    """Long texts are clipped. Other fields may be present."""

    id: Id
    node: str
    outcome: Annotated[str, Meta(description="`open`, `ok`, or the reason that it failed.")]
    calls: list[RecordedCall]
    rewards: Scores | None
    logs: list[str]
    stderr: str


class Records(Struct):
    records: list[Record]


class Listing(Struct):
    folder: bool
    entries: list[Any]


class Stored(Struct):
    size: int
    blake3: str


class Error(Struct):
    type: Annotated[str, Meta(description="The name of the Python client's exception.")]
    reason: str
    message: str
    hint: str
    traceback: str | UnsetType = UNSET
    scores: Scores | UnsetType = UNSET


class Failure(Struct):
    error: Error
