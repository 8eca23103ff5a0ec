"""`initialize` clients over HTTP, with no sticky routing."""

import secrets
import time
from contextlib import suppress
from functools import partial

import orjson

from mcp_cluster.declare.request import Caller
from mcp_cluster.dispatch.dispatcher import Dispatcher
from mcp_cluster.dispatch.receiver import ServerReceiver
from mcp_cluster.dispatch.seal import BrokenSeal
from mcp_cluster.dispatch.watchdog import Watch
from mcp_cluster.events.change import SESSION
from mcp_cluster.protocol import jsonrpc, meta
from mcp_cluster.protocol.errors import INVALID_REQUEST, McpError, quoted
from mcp_cluster.protocol.jsonrpc import Json, RequestId
from mcp_cluster.transport.exchange import Exchange
from mcp_cluster.transport.legacy.questions import Questions
from mcp_cluster.transport.legacy.store import URI, SessionEnded, SessionStore, StoreUnavailable, uris_in
from mcp_cluster.transport.legacy.streams import SessionStreams
from mcp_cluster.transport.legacy.translate import VERSIONS, Session, has_current_meta, negotiate

_SESSION_ID = b"mcp-session-id"
_VERSION = b"mcp-protocol-version"
_VERSIONS = tuple(version.encode() for version in VERSIONS)
_LONGEST_LIFE = 90 * 86_400
_MOST_CACHED = 20_000


class _SharedSession(Session):
    def __init__(self, owner: "LegacyHttp", name: str, version: str, capabilities: Json) -> None:
        super().__init__(owner.dispatcher, version, capabilities)
        self._owner = owner
        self.name = name
        self.checked_at = time.monotonic()

    async def subscribe(self, uri: str) -> None:
        store = self._owner.store
        self.check_room(len(uris_in(await store.read_intact(self.name)) | {uri}))
        self._owner.streams.remember(self.name, uri)
        await store.change(self.name, {URI + uri: ""}, "subscribe", uri)

    async def unsubscribe(self, uri: str) -> None:
        await self._owner.store.change(self.name, {URI + uri: None}, "unsubscribe", uri)

    async def set_log_level(self, level: str) -> None:
        await self._owner.store.change(self.name, {"level": level}, "level", level)
        await super().set_log_level(level)


class LegacyHttp:
    def __init__(self, dispatcher: Dispatcher, receiver: ServerReceiver, store: SessionStore) -> None:
        self.dispatcher = dispatcher
        self.store = store
        self.streams = SessionStreams(store)
        self._site = dispatcher.site
        self._questions = Questions(self._site, store)
        self._running: dict[tuple[str, RequestId], Watch] = {}
        # The bus keeps these true, so most requests need neither Redis nor a decryption.
        self._by_id: dict[tuple[bytes, str], str] = {}
        self._by_name: dict[str, _SharedSession] = {}
        self._looking_up: dict[str, object] = {}
        receiver.other_kinds[SESSION] = self._hear
        receiver.on_resync += [self._forget_all, self.streams.note_gap, self._questions.note_gap]

    def has_session(self, exchange: Exchange) -> bool:
        return _SESSION_ID in exchange.caller.by_name

    def claims(self, exchange: Exchange, message: Json) -> bool:
        version = exchange.caller.by_name.get(_VERSION)
        if has_current_meta(message) or version == meta.VERSION.encode():
            return False
        return version in _VERSIONS or self.has_session(exchange) or message.get("method") == "initialize"

    async def serve(self, exchange: Exchange, message: Json | None) -> None:
        """A GET or DELETE has no message."""
        caller = exchange.caller
        caller.mirrors = False
        if message and message.get("method") == "initialize" and exchange.id is not None:
            await self._initialize(exchange, exchange.id, message["params"])
            return
        if not self.has_session(exchange):
            raise McpError("Send initialize first, and then its Mcp-Session-Id header.", INVALID_REQUEST)
        if (version := caller.by_name.get(_VERSION, _VERSIONS[0])) not in _VERSIONS:
            raise McpError(f"A session cannot use version {quoted(version.decode('latin-1'))}.", INVALID_REQUEST)
        key = caller.by_name[_SESSION_ID], caller.subject
        session = self._by_name.get(self._by_id.get(key, ""))
        if session is None or time.monotonic() - session.checked_at > min(600, self.store.ttl / 4):
            session = await self._look_up(key)
        if message is None and exchange.scope["method"] == "GET":
            await self.streams.open(session.name, await session.listen(caller), exchange.sink)
        elif message is None:
            await self.store.end(session.name)
            self._hear(session.name, "end", "")
            await exchange.reply(b"")
        elif "method" in message and exchange.id is not None:
            running = session.name, exchange.id
            self._running[running] = exchange.watch
            try:
                ask = partial(self._questions.ask, session.name, exchange)
                result = await session.answer(message, caller, exchange.notify, ask)
            finally:
                self._running.pop(running, None)
            await exchange.reply(self.dispatcher.encode(exchange.id, result))
        else:
            await self._take(session, caller, message)
            await exchange.reply(b"", 202)

    async def _initialize(self, exchange: Exchange, id: RequestId, params: Json) -> None:
        caller = exchange.caller
        self._site.shared.rates.charge(caller)
        name = secrets.token_hex(16)
        version, capabilities = negotiate(params)
        result = await _SharedSession(self, name, version, capabilities).introduce(caller)
        # Reads must work through an outage. Without a record, this session ends when it first needs one.
        with suppress(StoreUnavailable):
            await self.store.write({name: {"epoch": self.store.epoch}})
        contents = [name, version, capabilities, int(time.time())]
        sealed = self._site.shared.sealer.seal(contents, self._binding(caller.subject), _LONGEST_LIFE)
        await exchange.reply(self.dispatcher.encode(id, result), headers={_SESSION_ID.decode(): sealed})

    async def _take(self, session: _SharedSession, caller: Caller, message: Json) -> None:
        """A response or a notification."""
        if "method" not in message:
            self._site.shared.rates.charge(caller)
            await self._questions.take_answer(session.name, message)
        elif message["method"] == "notifications/cancelled" and jsonrpc.is_id(id := message["params"].get("requestId")):
            if watch := self._running.get((session.name, id)):
                watch.interrupt()
            else:
                self._site.shared.rates.charge(caller)
                await self.store.tell(session.name, "cancel", orjson.dumps(id).decode())

    def _binding(self, subject: str) -> list[str]:
        return ["session", self._site.channel, subject]

    async def _look_up(self, key: tuple[bytes, str]) -> _SharedSession:
        sealed, subject = key
        try:
            name, version, capabilities, created = self._site.shared.sealer.open(
                sealed.decode("latin-1"), self._binding(subject)
            )
        except BrokenSeal:
            raise SessionEnded from None
        session = _SharedSession(self, name, version, capabilities)
        self._looking_up[name] = session
        try:
            [record] = await self.store.read([name])
            if "ended" in record or (not record and time.time() - created > self.store.ttl + 1):
                raise SessionEnded
            session.log_level = record.get("level", session.log_level)
            await self.store.write({name: {}})
        except StoreUnavailable:
            return session  # Its seal is enough for requests that store nothing.
        finally:
            unchanged = self._looking_up.pop(name, None) is session
        if unchanged:
            if len(self._by_id) >= _MOST_CACHED:
                self._by_name.pop(self._by_id.pop(next(iter(self._by_id))), None)
            self._by_id[key] = name
            self._by_name[name] = session
        return session

    def _forget_all(self) -> None:
        self._by_id.clear()
        self._by_name.clear()
        self._looking_up.clear()

    def _hear(self, name: str, event: str, detail: str) -> None:
        if event in ("end", "level"):
            self._by_name.pop(name, None)
            self._looking_up.pop(name, None)
        if event == "answer":
            self._questions.wake(detail)
        elif event == "cancel":
            if watch := self._running.get((name, orjson.loads(detail))):
                watch.interrupt()
        else:
            self.streams.hear(name, event, detail)
        if event == "end":
            for watch in [watch for (session, _), watch in self._running.items() if session == name]:
                watch.interrupt()
