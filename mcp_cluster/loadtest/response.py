"""The client's side of an HTTP response, and of the events in it."""

import asyncio
from typing import Any, cast

import httptools
import orjson

ANSWER_TIMEOUT = 30

_NO_ANSWER = "connection closed without an answer"


def message_in(event: bytes) -> Any:
    """None for a comment or an event without data. Raises ValueError."""
    if event.startswith(b"data:") and b"\n" not in event:
        data = event[5:]
    else:
        data = b"\n".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:"))
    return orjson.loads(data) if data.strip() else None


def split_events(data: bytes) -> list[bytes]:
    """The last item is the unfinished rest."""
    return (data.replace(b"\r\n", b"\n") if b"\r" in data else data).split(b"\n\n")


class Response(asyncio.Protocol):
    """Subclasses take the body through `on_body`, as httptools calls it, and its end through `finish`."""

    __slots__ = ("is_events", "parser", "retry_after", "status", "transport")

    def __init__(self) -> None:
        self.parser: httptools.HttpResponseParser | None = None
        self.transport: asyncio.Transport | None = None
        self.status = 0
        self.is_events = False
        self.retry_after = 0

    def finish(self, fault: str | None) -> None:
        """The response is over. This may be called again when the connection closes."""
        raise NotImplementedError

    def send(self, request: bytes) -> None:
        if self.transport is None or self.transport.is_closing():
            raise ConnectionError(_NO_ANSWER)
        self.transport.write(request)

    def close(self) -> None:
        transport, self.transport, self.parser = self.transport, None, None
        if transport:
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        if parser := self.parser:
            try:
                parser.feed_data(data)
            except httptools.HttpParserCallbackError:
                raise
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self.finish("the answer is not valid HTTP")
                self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.transport:
            # Without a length or chunks, the close is what ends a body.
            self.finish(None if self.status else _NO_ANSWER)
            self.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        name, value = name.lower(), value.strip()
        if name == b"content-type":
            self.is_events = value.lower().startswith(b"text/event-stream")
        elif name == b"retry-after" and value.isdigit():
            self.retry_after = int(value[:6])

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code() if self.parser else 0

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self.finish(None)
