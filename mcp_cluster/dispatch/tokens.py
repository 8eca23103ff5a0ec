"""Keeping open streams only for callers who may still have them."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from mcp_cluster.dispatch.streams import Listener, Streams
from mcp_cluster.events.bus import Bus
from mcp_cluster.events.errors import PublishError
from mcp_cluster.events.revocation import recently_revoked

_AT_ONCE = 32


class TokenChecks:
    def __init__(self, streams: Streams, bus: Bus, interval: float) -> None:
        self._streams = streams
        self._bus = bus
        self._interval = interval
        self._after_gap = asyncio.Event()
        self._applied: dict[str, float] = {}

    def revoke(self, subject: str, id: str) -> None:
        if id not in self._applied:
            self._applied[id] = time.monotonic()
            self._streams.end_subject(subject)

    def note_gap(self) -> None:
        self._after_gap.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._after_gap.wait(), self._interval)
            if self._after_gap.is_set():
                self._after_gap.clear()
                await self._apply_missed_revocations()
            listeners = iter([listener for group in self._streams.by_subject.values() for listener in group])
            await asyncio.gather(*(self._verify_again(listeners) for _ in range(_AT_ONCE)))
            self._applied = {id: at for id, at in self._applied.items() if at > time.monotonic() - 3600}
            await asyncio.sleep(min(1, self._interval))  # A run of gaps must not flood the verifier.

    async def _apply_missed_revocations(self) -> None:
        if self._streams.by_subject:
            try:
                revoked = await asyncio.to_thread(recently_revoked, self._bus)
            except PublishError:
                self._after_gap.set()
                return
            for id, subject in revoked.items():
                self.revoke(subject, id)

    async def _verify_again(self, listeners: Iterator[Listener]) -> None:
        for listener in listeners:
            caller = listener.caller
            if listener.ended or not caller or not caller.verify_again:
                continue
            identity = None
            with suppress(Exception):  # The verifier's failure has been logged, and lets nobody stay.
                identity = await caller.verify_again()
            if identity and identity.subject == caller.subject:
                caller.identity = identity
                listener.watch_expiry()
            else:
                listener.end("token-rejected")
            await asyncio.sleep(0)
