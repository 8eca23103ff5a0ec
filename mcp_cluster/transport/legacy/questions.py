"""Requests from the server to the client, whose answers may reach any worker."""

import asyncio
import secrets
from contextlib import suppress
from time import monotonic

import orjson

from mcp_cluster.dispatch.seal import BrokenSeal
from mcp_cluster.dispatch.site import Site
from mcp_cluster.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, McpError, Refusal
from mcp_cluster.protocol.frames import SSE
from mcp_cluster.protocol.jsonrpc import Json
from mcp_cluster.transport.exchange import EVENT_STREAM, Exchange
from mcp_cluster.transport.legacy.store import SessionStore, StoreUnavailable

_ANSWER_LIFETIME = 120


class Questions:
    """A question's id is sealed, so only real ones can put an answer in Redis. The answer is sealed there too."""

    def __init__(self, site: Site, store: SessionStore) -> None:
        self._shared = site.shared
        self._store = store
        self._waiting: dict[str, asyncio.Event] = {}
        self._answers: dict[str, Json] = {}

    async def ask(self, session: str, exchange: Exchange, method: str, params: Json) -> Json:
        if not exchange.accepts(EVENT_STREAM):
            raise Refusal(406, f"This request needs input, and so {EVENT_STREAM} in the Accept header.")
        settings = self._shared.settings
        name = secrets.token_hex(12)
        id = self._shared.sealer.seal(name, ["question", session], settings.request_state_ttl)
        deadline = monotonic() + settings.request_state_ttl
        answered = self._waiting[name] = asyncio.Event()
        self._shared.in_flight[0] += 1
        try:
            request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            await exchange.send_event(SSE.frame(orjson.dumps(request)))
            while (left := deadline - monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(answered.wait(), min(left, settings.keep_alive, _ANSWER_LIFETIME / 2))
                answered.clear()
                if answer := self._answers.get(name) or await self._stored(name):
                    return answer
                await exchange.send_event(SSE.keep_alive)
        finally:
            self._shared.in_flight[0] -= 1
            del self._waiting[name]
            self._answers.pop(name, None)
        raise McpError(f"The client did not answer in time ({settings.limit('request_state_ttl')}).", INTERNAL_ERROR)

    async def take_answer(self, session: str, message: Json) -> None:
        try:
            name = self._shared.sealer.open(message["id"], ["question", session])
        except BrokenSeal as cause:
            raise McpError(f"The response's id {cause}.", INVALID_REQUEST) from None
        if name in self._waiting:
            self._answers[name] = message
            self.wake(name)
        else:
            sealed = self._shared.sealer.seal(message, ["answer", name], _ANSWER_LIFETIME)
            await self._store.write({f"answer:{name}": {"message": sealed}}, _ANSWER_LIFETIME)
            await self._store.tell(session, "answer", name)

    def wake(self, name: str) -> None:
        if name in self._waiting:
            self._waiting[name].set()

    def note_gap(self) -> None:
        for answered in self._waiting.values():
            answered.set()

    async def _stored(self, name: str) -> Json | None:
        with suppress(StoreUnavailable, KeyError, BrokenSeal):
            [record] = await self._store.read([f"answer:{name}"])
            answer: Json = self._shared.sealer.open(record["message"], ["answer", name])
            return answer
        return None
