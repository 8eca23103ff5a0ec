"""What the workers share about a session.

Its id is a sealed `[name, version, capabilities, created]`. Its record, `session:<name>`, has the fields `epoch`,
`level`, `streamed`, `ended`, and `uri:<URI>` for each subscription. A record is intact only under the bus's present
epoch: an older one may have come back from a file or a replica without its last changes.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mcp_cluster.dispatch.site import Site
from mcp_cluster.events.bus import Follower
from mcp_cluster.events.change import SESSION
from mcp_cluster.events.errors import PublishError
from mcp_cluster.events.publisher import Publisher
from mcp_cluster.protocol.errors import Refusal, retry_later

URI = "uri:"

Record = dict[str, str]
Fields = Mapping[str, str | None]

# The worker that holds the session's stream restores a lost record well within this time.
_RESTORE_WAIT = 2.5


class SessionEnded(Refusal):
    def __init__(self) -> None:
        super().__init__(404, "The session is unknown or has ended. Send initialize again.")


class StoreUnavailable(Refusal):
    def __init__(self) -> None:
        refusal = retry_later(503, "Sessions cannot be changed while the event bus is down.")
        super().__init__(refusal.status, refusal.message, refusal.headers)


def uris_in(record: Record) -> set[str]:
    return {field.removeprefix(URI) for field in record if field.startswith(URI)}


class SessionStore:
    def __init__(self, site: Site, publisher: Publisher, follower: Follower) -> None:
        self._site = site
        self._publisher = publisher
        self._follower = follower
        self.ttl = site.shared.settings.session_ttl

    @property
    def epoch(self) -> str:
        return self._follower.epoch

    async def read(self, names: Sequence[str]) -> list[Record]:
        records: list[Record] = await self._use(self._publisher.bus.read, [f"session:{name}" for name in names])
        return records

    async def write(self, records: Mapping[str, Fields], ttl: float | None = None) -> None:
        named = {f"session:{name}": fields for name, fields in records.items()}
        await self._use(self._publisher.bus.write, named, ttl or self.ttl)

    async def tell(self, name: str, event: str, detail: str = "") -> None:
        try:
            await self._publisher.publish(self._site.channel, [(SESSION, name, event, detail)])
        except PublishError:
            raise StoreUnavailable from None

    async def change(self, name: str, fields: Fields, event: str, detail: str = "") -> None:
        await self.write({name: fields})
        await self.tell(name, event, detail)

    async def end(self, name: str) -> None:
        [record] = await self.read([name])
        await self.change(name, {**dict.fromkeys(record), "ended": "1"}, "end")

    async def read_intact(self, name: str) -> Record:
        """A session whose subscriptions may have been lost is ended, so that its client starts again."""
        for _ in range(int(_RESTORE_WAIT / 0.1)):
            [record] = await self.read([name])
            if "ended" in record:
                raise SessionEnded
            if record.get("epoch") == self.epoch:
                return record
            await asyncio.sleep(0.1)
        await self.end(name)
        raise SessionEnded

    async def _use(self, operation: Callable[..., Any], *arguments: object) -> Any:
        if self._site.shared.streams.bus_down_since is not None:
            raise StoreUnavailable
        try:
            return await asyncio.to_thread(operation, *arguments)
        except PublishError:
            raise StoreUnavailable from None
