"""The GET streams that this worker holds, kept in step with their sessions' records."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from mcp_cluster.dispatch.listen import Listen
from mcp_cluster.dispatch.streams import Listener, Reason, Sink
from mcp_cluster.protocol.errors import Refusal
from mcp_cluster.protocol.frames import SSE
from mcp_cluster.transport.legacy.store import URI, Fields, SessionEnded, SessionStore, StoreUnavailable, uris_in
from mcp_cluster.transport.legacy.translate import SessionFrames

_FRAMES = SessionFrames(SSE)
_BATCH = 500
# A stream's worker has noticed a gap well within this time.
_REPLAY_WINDOW = 15.0


@dataclass(slots=True, eq=False)
class _Held:
    listen: Listen
    mark: str = field(default_factory=lambda: secrets.token_hex(8))
    is_announced: bool = False
    uris: set[str] = field(default_factory=set)
    listener: Listener | None = None
    ended: Reason | None = None

    def add(self, uri: str, announce: bool) -> None:
        self.uris.add(uri)
        if self.listener:
            self.listen.follow(self.listener, uri, announce=announce)

    def remove(self, uri: str) -> None:
        self.uris.discard(uri)
        if self.listener:
            self.listen.unfollow(self.listener, uri)

    def end(self, reason: Reason) -> None:
        self.ended = reason
        if self.listener:
            self.listener.end(reason)


class SessionStreams:
    def __init__(self, store: SessionStore) -> None:
        self._store = store
        self._held: dict[str, _Held] = {}
        self._recent: dict[tuple[str, str], tuple[float, str]] = {}
        """Subscriptions made here lately, with when and under which epoch."""
        self._after_gap = asyncio.Event()

    async def open(self, name: str, listen: Listen, sink: Callable[[], Sink]) -> None:
        streams = listen.site.shared.streams
        streams.check_room(listen.request._caller)
        if earlier := self._held.get(name):
            earlier.end("replaced")
        # Held before the record is read, so that no subscription falls between the two.
        held = self._held[name] = _Held(listen)
        try:
            record = await self._store.read_intact(name)
            await self._store.change(name, {"streamed": "1"}, "stream", held.mark)
            if held.ended:
                raise SessionEnded if held.ended == "session-ended" else Refusal(409, "A newer stream is open.")
            held.listener = listener = listen.open(_FRAMES, sink())
        except BaseException:
            self._release(name, held)
            raise
        listener.on_lost = partial(self._release, name, held)
        for uri in held.uris | uris_in(record):
            held.add(uri, announce=True)
        if "streamed" in record:
            streams.hub.resync([listener])

    def remember(self, name: str, uri: str) -> None:
        now = monotonic()
        while self._recent and next(iter(self._recent.values()))[0] < now - _REPLAY_WINDOW:
            del self._recent[next(iter(self._recent))]
        self._recent.pop((name, uri), None)
        self._recent[name, uri] = now, self._store.epoch

    def hear(self, name: str, event: str, detail: str) -> None:
        if event == "unsubscribe":
            self._recent.pop((name, detail), None)
        if (held := self._held.get(name)) is None:
            return
        if event in ("subscribe", "restore"):
            held.add(detail, announce=event == "restore")
        elif event == "unsubscribe":
            held.remove(detail)
        elif event == "end":
            held.end("session-ended")
        elif event == "stream" and detail == held.mark:
            held.is_announced = True
        elif event == "stream" and held.is_announced:  # The bus's order decides which of two is the newer.
            held.end("replaced")

    def note_gap(self) -> None:
        self._after_gap.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._after_gap.wait(), self._store.ttl / 4)
            self._after_gap.clear()
            try:
                everything = list(self._held.items())
                for start in range(0, len(everything), _BATCH):
                    await self._reconcile(dict(everything[start : start + _BATCH]))
                await self._replay()
            except StoreUnavailable:
                self._after_gap.set()
            await asyncio.sleep(0.1)

    async def _reconcile(self, some: dict[str, _Held]) -> None:
        """Take what was missed from intact records, restore the others, and renew the lifetimes of all."""
        before = [set(held.uris) for held in some.values()]
        records = await self._store.read(list(some))
        writes: dict[str, Fields] = {}
        for (name, held), known, record in zip(some.items(), before, records, strict=True):
            if "ended" in record:
                held.end("session-ended")
                continue
            for uri in uris_in(record) - known:
                held.add(uri, announce=True)
            if record.get("epoch") == self._store.epoch:
                for uri in known - uris_in(record):
                    held.remove(uri)
                writes[name] = {}
            elif held.listener:  # One that is still opening knows too little to vouch for the record.
                writes[name] = {"epoch": self._store.epoch, "streamed": "1"} | {URI + u: "" for u in held.uris}
        await self._store.write(writes)

    async def _replay(self) -> None:
        """Redis may have lost a subscription before the stream's worker heard of it."""
        for (name, uri), (_, epoch) in list(self._recent.items()):
            if epoch != self._store.epoch:
                await self._store.change(name, {URI + uri: ""}, "restore", uri)
                self._recent.pop((name, uri), None)

    def _release(self, name: str, held: _Held) -> None:
        if self._held.get(name) is held:
            del self._held[name]
