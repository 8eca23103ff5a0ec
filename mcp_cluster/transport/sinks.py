"""The two ways in which a listener's bytes reach an HTTP client."""

import asyncio
import contextvars
from collections.abc import Iterable
from typing import Protocol

import anyio
from starlette.types import Receive, Scope, Send

from mcp_cluster.dispatch.pools import TaskPool
from mcp_cluster.dispatch.streams import Listener

DIRECT = "mcp_cluster.direct"
"""The ASGI extension through which `serve` offers the connection itself."""

SSE_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
)


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


_RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\n%btransfer-encoding: chunked\r\nconnection: close\r\n\r\n" % header_lines(
    SSE_HEADERS
)


class DirectConnection(Protocol):
    def is_free_for(self, scope: Scope) -> bool:
        """Whether this request is the only one on the connection, and all earlier output has left."""

    def respond(self, status: int, header_lines: bytes, body: bytes) -> None: ...

    def hand_over(self, protocol: asyncio.Protocol) -> asyncio.Transport: ...


class DirectSink(asyncio.Protocol):
    """Takes the place of the HTTP server on the connection, so an idle listener needs no task or parser."""

    __slots__ = ("_connection", "_listener", "_transport")

    def __init__(self, connection: DirectConnection) -> None:
        self._connection: DirectConnection | None = connection

    def open(self, listener: Listener, first: bytes) -> None:
        assert self._connection
        self._listener = listener
        self._transport = self._connection.hand_over(self)
        self._connection = None
        self._transport.write(b"%b%x\r\n%b\r\n" % (_RESPONSE_HEAD, len(first), first))

    def write(self, data: bytes) -> None:
        try:  # noqa: SIM105 (suppress would add a tenth to the cost of a frame)
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        except RuntimeError:
            pass  # The connection is closed, and connection_lost is on its way.

    def close(self, last: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(last), last))
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def pause_writing(self) -> None:
        self._listener.pause()

    def resume_writing(self) -> None:
        self._listener.resume()

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.lost()
        del self._listener


class AsgiSink:
    """Sends from the worker's task pool. The request's own task only waits for the end."""

    __slots__ = ("_context", "_data", "_last", "_listener", "_pool", "_send", "_sending", "_started", "_waiting")

    def __init__(self, pool: TaskPool, send: Send) -> None:
        self._pool = pool
        self._send = send
        self._context = contextvars.copy_context()
        self._data = b""
        self._last = False
        self._started = False
        self._sending = False
        self._waiting = anyio.CancelScope()

    def open(self, listener: Listener, first: bytes) -> None:
        self._listener = listener
        self.write(first)

    async def hold(self, receive: Receive) -> None:
        try:
            with self._waiting:
                while (await receive())["type"] != "http.disconnect":
                    pass
        finally:
            self._listener.lost()

    def write(self, data: bytes) -> None:
        self._data += data
        if not self._sending:
            self._sending = True
            self._listener.pause()
            self._pool.submit(self._context, self._flush)

    def close(self, last: bytes) -> None:
        self._last = True
        self.write(last)

    def abort(self) -> None:
        self._data = b""
        self._waiting.cancel()

    async def _flush(self) -> None:
        more = True
        try:
            if not self._started:
                self._started = True
                await self._send({"type": "http.response.start", "status": 200, "headers": list(SSE_HEADERS)})
            while data := self._data:
                self._data = b""
                more = not self._last
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except Exception:  # Some servers and middleware raise when the client has gone.
            self._listener.drop("disconnected")
            return
        self._sending = False
        if more:
            self._listener.resume()
        else:
            self._waiting.cancel()
