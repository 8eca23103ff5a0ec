"""Workers of the soak's application, and thousands of light listeners on them."""

import asyncio
import json
import re
import time
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from mcp_cluster.protocol.client import encode_request, listen_params, request_headers
from tests.support import hosting
from tests.support.wire import LISTEN

SERVER = "Soak"


def item(id):
    return f"soak://items/{id}"


def workers_on(redis_url, count, **env):
    return hosting.workers_on(redis_url, count, "tests.soak.server", **env)


def events(worker, *kinds, since=0.0):
    """The times at which a worker logged one of these events."""
    logged = re.findall(r"EVENT (\S+) (\S+)\n", worker.output)
    return [float(at) for kind, at in logged if kind in kinds and float(at) >= since]


def is_on_the_bus(worker):
    return max(events(worker, "gap"), default=0) <= max(events(worker, "bus-up"), default=0)


def listen_request(uri):
    body = encode_request(1, LISTEN, listen_params([uri], False))
    headers = request_headers(LISTEN) | {"Host": "127.0.0.1", "Content-Length": len(body)}
    return "".join(["POST /mcp HTTP/1.1\r\n", *(f"{k}: {v}\r\n" for k, v in headers.items()), "\r\n"]).encode() + body


class Listener(asyncio.Protocol):
    """Follows one URI. `heard_at` holds the time of each notification since it was last cleared."""

    def __init__(self, url, uri):
        self.url = url
        self.uri = uri
        self.heard_at = []
        self.is_open = False
        self._named = json.dumps(uri).encode()

    async def connect(self):
        self._rest = b""
        self._answered = asyncio.Event()
        await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", urlsplit(self.url).port)

    async def open(self):
        """Tries until it is acknowledged."""
        async with asyncio.timeout(60):
            while not self.is_open:
                with suppress(OSError):
                    await self.connect()
                    self.transport.write(listen_request(self.uri))
                    await self._answered.wait()
                if not self.is_open:
                    await asyncio.sleep(0.1)

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        *frames, self._rest = (self._rest + data).split(b"\n\n")
        for frame in frames:
            if b"resources/updated" in frame and self._named in frame:
                self.heard_at.append(time.time())
            elif b"acknowledged" in frame and self._named in frame:
                self.is_open = True
                self._answered.set()
        if self._rest.startswith(b"HTTP/1.1 5"):
            self.transport.abort()

    def connection_lost(self, exc):
        self.is_open = False
        self._answered.set()


async def open_all(listeners):
    closed = iter([each for each in listeners if not each.is_open])

    async def open_some():
        for each in closed:
            await each.open()

    await asyncio.gather(*(open_some() for _ in range(64)))


@asynccontextmanager
async def listening(listeners):
    await open_all(listeners)
    try:
        yield listeners
    finally:
        for each in listeners:
            each.transport.abort()
        await asyncio.sleep(0.05)
