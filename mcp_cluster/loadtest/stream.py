"""One listen stream, from its request to its end."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

from mcp_cluster.loadtest.ledger import Subscription, Topic
from mcp_cluster.loadtest.response import Response, message_in, split_events
from mcp_cluster.loadtest.tally import Kind
from mcp_cluster.protocol.frames import ACKNOWLEDGED, UPDATED
from mcp_cluster.protocol.meta import END_REASON, SUBSCRIPTION_ID

if TYPE_CHECKING:
    from mcp_cluster.loadtest.crowd import Crowd

_LONGEST_EVENT = 16 * 1024 * 1024
_LONGEST_REFUSAL = 64 * 1024


@dataclass(slots=True, eq=False)
class Listener:
    """A simulated client, which outlives its streams."""

    id: int
    target: int
    topics: dict[str, Topic]
    slow: bool
    reads: bool
    stream: Stream | None = None
    """Set from the acknowledgement to the end."""
    tried: bool = False
    has_opened: bool = False
    failures: int = 0
    stale: bool = False
    proven: bool = False


class Stream(Response):
    __slots__ = ("_crowd", "_known", "_listener", "_repeat", "_rest", "answered", "awaited", "subscriptions")

    def __init__(self, crowd: Crowd, listener: Listener) -> None:
        super().__init__()
        self._crowd = crowd
        self._listener = listener
        self._rest = b""
        self._known: dict[bytes, str] = {}
        """Events that have been decoded once, with their URIs."""
        self._repeat: tuple[bytes, str, Subscription] | None = None
        """The latest read, if it was exactly one chunk with one notification. Its twin needs no parsing."""
        self.subscriptions: dict[str, Subscription] = {}
        self.answered: asyncio.Future[None] | None = asyncio.get_running_loop().create_future()
        self.awaited: list[tuple[Subscription, int]] | None = None
        """For a stream that leaves once it has heard this much."""

    def data_received(self, data: bytes) -> None:
        repeat = self._repeat
        if repeat and data == repeat[0] and self.awaited is None:
            crowd = self._crowd
            crowd.catch_up()
            crowd.notified(self._listener, repeat[1], repeat[2], monotonic())
            return
        self._repeat = None
        super().data_received(data)
        if self._repeat and data != self._repeat[0]:  # on_body has offered one, which may be only part of this read.
            self._repeat = None

    def on_body(self, body: bytes) -> None:
        if self.status != 200 or not self.is_events:
            self._rest += body
            if len(self._rest) > _LONGEST_REFUSAL:
                self.finish(None)
            return
        crowd = self._crowd
        crowd.catch_up()
        now = monotonic()
        events = split_events(self._rest + body)
        self._rest = events.pop()
        for event in events:
            if self.transport is None:
                return
            uri = self._known.get(event) or self._decode(event, now)
            if uri is not None:
                crowd.notified(self._listener, uri, self.subscriptions[uri], now)
                if len(self.subscriptions) == 1 and body == event + b"\n\n":
                    self._repeat = b"%x\r\n%b\r\n" % (len(body), body), uri, self.subscriptions[uri]
        if self.awaited is not None:
            self.leave_if_served()
        if len(self._rest) > _LONGEST_EVENT:
            self.finish("an event that never ends")

    def leave_if_served(self) -> None:
        if self.transport and all(each.heard >= min(owed, each.topic.owed) for each, owed in self.awaited or ()):
            self._crowd.tally.churned += 1
            self.stop()

    def finish(self, fault: str | None) -> None:
        if self.subscriptions:
            self.stop("ended", fault or "cut without a final result")
        elif self.status == 200 and self.is_events:
            self.stop("refused", fault or "closed before the acknowledgement")
        else:
            self.stop("refused", fault or self._crowd.targets[self._listener.target].refusal(self.status, self._rest))

    def stop(self, kind: Kind | None = None, cause: str = "") -> None:
        if self.transport:
            self.close()
            if kind:
                self._crowd.tally.note(kind, self._listener.target, cause)
            if self.subscriptions:
                self._crowd.lost(self._listener, self, by_choice=kind is None)
            self._answer()

    def _answer(self) -> None:
        answered, self.answered = self.answered, None
        if answered and not answered.done():
            answered.set_result(None)

    def _decode(self, event: bytes, now: float) -> str | None:
        """The URI, if this is a notification that the stream asked for. Anything else is dealt with here."""
        listener = self._listener
        quote = self._crowd.targets[listener.target].quote
        try:
            message = message_in(event)
            if message is None:
                return None
            if "method" not in message:
                self._end(message)
                return None
            method, params = message["method"], message["params"]
            if params["_meta"][SUBSCRIPTION_ID] != listener.id:
                cause = "a frame of another subscription"
            elif method == ACKNOWLEDGED and not self.subscriptions:
                self._acknowledge(params["notifications"].get("resourceSubscriptions") or [], now)
                return None
            elif method != UPDATED:
                cause = quote(method)
            elif (uri := params["uri"]) in self.subscriptions:
                if len(self._known) < len(self.subscriptions):
                    self._known[event] = uri
                return str(uri)
            else:
                cause = f"an update of {quote(uri)}" if self.subscriptions else "an update before the acknowledgement"
        except (ValueError, LookupError, TypeError, AttributeError):
            cause = "a frame that cannot be read"
        self._crowd.tally.note("unasked", listener.target, cause)
        return None

    def _end(self, message: Any) -> None:
        if "error" in message:
            said = message["error"]["message"]
        else:
            said = message["result"].get("_meta", {}).get(END_REASON, "no reason given")
        self.stop("ended" if self.subscriptions else "refused", self._crowd.targets[self._listener.target].quote(said))

    def _acknowledge(self, honoured: list[str], now: float) -> None:
        topics = self._listener.topics
        if missing := topics.keys() - set(honoured):
            self.stop("left out", min(missing))
            return
        self.subscriptions = {uri: Subscription(topic, now) for uri, topic in topics.items()}
        self._crowd.gained(self._listener, self)
        self._answer()
