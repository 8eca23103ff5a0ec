"""A block that gathers changes, and publishes them only if it succeeds."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from mcp_cluster.events.change import Change
from mcp_cluster.events.errors import PublishError
from mcp_cluster.events.publisher import Publisher


class Batch:
    """An inner batch publishes by itself, since its own commit stands even if the outer block then fails."""

    def __init__(self, current: "ContextVar[Batch | None]", publisher: Callable[[], Publisher]) -> None:
        self._current = current
        self._publisher = publisher
        self._lock = threading.Lock()
        self._changes: dict[str, dict[Change, None]] | None = None

    def add(self, channel: str, changes: Sequence[Change]) -> bool:
        """False when the block is not running here, as for a task that outlives it or a forked child."""
        if self._pid != os.getpid():
            return False
        with self._lock:
            if self._changes is None:
                return False
            self._changes.setdefault(channel, {}).update(dict.fromkeys(changes))
            return True

    def __enter__(self) -> None:
        self._publisher()  # A missing bus shows before the block does its work.
        self._pid = os.getpid()
        self._changes = {}
        self._token = self._current.set(self)

    def __exit__(self, kind: object, *_: object) -> None:
        failures = []
        for channel, changes in self._close(kind):
            try:
                self._publisher().publish_blocking(channel, changes)
            except PublishError as failure:
                failures.append(failure)  # The other servers' changes still go out.
        if failures:
            raise failures[0]

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, *_: object) -> None:
        await asyncio.gather(*(self._publisher().publish(*each) for each in self._close(kind)))

    def _close(self, failure: object) -> list[tuple[str, list[Change]]]:
        self._current.reset(self._token)
        with self._lock:
            gathered, self._changes = self._changes or {}, None
        return [] if failure else [(channel, list(changes)) for channel, changes in gathered.items()]
