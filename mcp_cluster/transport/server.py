"""uvicorn as `serve` runs it: with a direct path for replies and streams, and limits on the request's head."""

import asyncio
import socket
import time
from contextlib import nullcontext
from math import inf
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from mcp_cluster.protocol import jsonrpc
from mcp_cluster.protocol.errors import Refusal
from mcp_cluster.settings import Settings
from mcp_cluster.transport.sinks import DIRECT, header_lines

# Longer than load balancers keep an idle connection, so that they close it first.
_IDLE_TIMEOUT = 75
# A request may already be on its way to a connection that looks idle.
_LAST_CALL = 0.2
_UNSENT_BYTES = 128 * 1024


class Connection(HttpToolsProtocol):
    settings: Settings
    date_line = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.extensions = {DIRECT: self}
        self.due = time.monotonic() + self.settings.request_timeout
        self.head_bytes: int | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.extensions.clear()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.head_bytes is not None:
            self.head_bytes += len(data)
            if self.head_bytes > self.settings.max_header_bytes:
                self._refuse_large_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = self.extensions  # type: ignore[typeddict-item]
        self.head_bytes = 0
        if self.due != inf:
            self.due = time.monotonic() + self.settings.request_timeout

    def on_headers_complete(self) -> None:
        self.head_bytes = None
        self.due = inf
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            # The sweep stands in for uvicorn's timer after each response.
            self.due = time.monotonic() + _IDLE_TIMEOUT
            self.flow.resume_reading()

    def shutdown(self) -> None:
        self.retire(0)
        if self.cycle is not None:
            self.cycle.keep_alive = False
        self.loop.call_later(_LAST_CALL, super().shutdown)

    def expire(self) -> None:
        if self.head_bytes is None:
            self.transport.close()
        else:
            self._refuse(408, f"The request arrived too slowly ({self.settings.limit('request_timeout')}).")

    def _refuse_large_head(self) -> None:
        self._refuse(431, f"The headers are too large ({self.settings.limit('max_header_bytes')}).")

    def _refuse(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            body = jsonrpc.encode_error(None, Refusal(status, message))
            self._write(status, b"content-type: application/json\r\nconnection: close\r\n", body)
            self.transport.close()

    def _write(self, status: int, lines: bytes, body: bytes) -> None:
        head = b"%b%b%bcontent-length: %d\r\n\r\n" % (STATUS_LINE[status], self.date_line, lines, len(body))
        self.transport.writelines((head, body))

    # The DirectConnection protocol

    def is_free_for(self, scope: Scope) -> bool:
        own: Any = self.cycle.scope
        return own is scope and own["method"] != "HEAD" and not (self.flow.write_paused or self.transport.is_closing())

    def respond(self, status: int, header_lines: bytes, body: bytes) -> None:
        cycle = self.cycle
        cycle.response_started = cycle.response_complete = True
        if cycle.keep_alive:
            self._write(status, header_lines, body)
            self.on_response_complete()
        else:
            self._write(status, header_lines + b"connection: close\r\n", body)
            self.transport.close()

    def hand_over(self, protocol: asyncio.Protocol) -> asyncio.Transport:
        self.cycle.response_started = self.cycle.response_complete = True
        self.connections.discard(self)
        self.flow.resume_reading()
        self.transport.set_protocol(protocol)
        # Without these cycles, the request's memory is freed now rather than at some later collection.
        self.extensions.clear()
        self.parser = self.cycle = None  # type: ignore[assignment]
        return self.transport


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._connection_class: Any = type("Connection", (Connection,), {"settings": settings})
        self._settings = settings
        config = uvicorn.Config(
            app,
            http=self._connection_class,
            loop="uvloop",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=65535,
            timeout_keep_alive=_IDLE_TIMEOUT,
            timeout_lame_duck=settings.drain_delay,  # type: ignore[arg-type]
            timeout_graceful_shutdown=settings.drain_timeout + 0.5,  # type: ignore[arg-type]
        )
        super().__init__(config)

    def capture_signals(self) -> Any:
        """The process decides what a signal means, and sets `should_exit`."""
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for each in sockets or ():
            self._tune(each)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        should_exit = await super().on_tick(counter)
        if counter % 5 == 0:
            self._connection_class.date_line = header_lines(self.server_state.default_headers)
            now = time.monotonic()
            for connection in [each for each in self.server_state.connections if each.due < now]:  # type: ignore[union-attr]
                connection.expire()  # type: ignore[union-attr]
        return should_exit

    def _tune(self, listening: socket.socket) -> None:
        """Accepted sockets inherit these, where the system has them."""
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {
            # The kernel gives up on a peer that has vanished, a little after the write deadline would.
            "TCP_USER_TIMEOUT": int((self._settings.write_timeout + 2) * 1000),
            "TCP_KEEPIDLE": _IDLE_TIMEOUT,
            # Otherwise the kernel takes megabytes for a stalled reader before updates begin to merge.
            "TCP_NOTSENT_LOWAT": _UNSENT_BYTES,
        }
        for name, value in options.items():
            if hasattr(socket, name):
                listening.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), min(value, 2**31 - 1))
