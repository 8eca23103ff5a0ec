"""Who is calling, and what they ask."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mcp_cluster.protocol import meta
from mcp_cluster.protocol.jsonrpc import Json, RequestId


@dataclass(frozen=True, slots=True)
class Identity:
    subject: str
    scopes: Collection[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False)
    expires_at: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.subject, str) or not self.subject:
            raise TypeError("An Identity's subject must be a string that is not empty.")
        if self.expires_at is not None and not isinstance(self.expires_at, int | float):
            raise TypeError("An Identity's expires_at must be in Unix seconds.")
        # Left as one string, "orders:read" would be `in` "orders:read-nothing".
        scopes = self.scopes.split() if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", frozenset(scopes))


class Caller:
    """What a transport knows of the other end."""

    identity: Identity | None = None
    verify_again: Callable[[], Awaitable[Identity | None]] | None = None
    raw_headers: Iterable[tuple[bytes, bytes]] = ()

    @property
    def subject(self) -> str:
        return self.identity.subject if self.identity else ""

    @property
    def address(self) -> str:
        return ""

    @property
    def key(self) -> tuple[str, str]:
        """What limits count by: the subject, or else the address."""
        return (self.subject, "") if self.identity else ("", self.address)

    @cached_property
    def headers(self) -> Mapping[str, str]:
        return {name.decode("latin-1"): value.decode("latin-1") for name, value in self.raw_headers}

    def check_mirrored(self, header: str, value: object) -> None:
        """Refuse the request if a header should repeat this value of the body, and does not."""


Notify = Callable[[str, Json], Awaitable[None]]


class McpRequest:
    """The request that a handler or hook is serving.

    Reading anything that tells one caller from another marks the request `personal`, and its result private.
    """

    __slots__ = (
        "_caller",
        "_notify",
        "_params",
        "_personal",
        "arguments",
        "id",
        "method",
        "request_state",
        "uri",
        "uri_variables",
    )

    def __init__(self, id: RequestId, method: str, params: Json, caller: Caller, notify: Notify | None = None) -> None:
        self.id = id
        self.method = method
        self.uri = ""
        self.uri_variables: Mapping[str, Any] = {}
        self.arguments: Mapping[str, Any] = {}
        self.request_state: Any = None
        self._params = params
        self._caller = caller
        self._notify = notify
        self._personal = False

    def _about(self, uri: str, variables: Mapping[str, Any]) -> "McpRequest":
        """The same request, narrowed to one of the many URIs that it concerns."""
        narrowed = McpRequest(self.id, self.method, self._params, self._caller)
        narrowed.uri = uri
        narrowed.uri_variables = variables
        return narrowed

    @property
    def identity(self) -> Identity | None:
        self._personal = True
        return self._caller.identity

    @property
    def headers(self) -> Mapping[str, str]:
        """HTTP headers, by lower-case name."""
        self._personal = True
        return self._caller.headers

    @property
    def params(self) -> Mapping[str, Any]:
        self._personal = True
        return self._params

    @property
    def meta(self) -> Mapping[str, Any]:
        found: Json = self.params["_meta"]
        return found

    @property
    def client_capabilities(self) -> Mapping[str, Any]:
        found: Json = self.meta[meta.CLIENT_CAPABILITIES]
        return found

    @property
    def input_responses(self) -> Mapping[str, Mapping[str, Any]]:
        """The client's answers to an `InputRequiredResult`, under the same keys."""
        return self.params.get("inputResponses") or {}
