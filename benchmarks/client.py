"""The load client: raw sockets on epoll, so that it keeps ahead of the fastest server."""

import os
import select
import socket
import struct
import time
from collections import deque
from contextlib import closing
from http.client import HTTPResponse

import httptools
import orjson

from benchmarks.processes import PATIENCE, Failure, expect

MODERN, LEGACY = "2026-07-28", "2025-11-25"
CLIENT = {"name": "bench", "version": "1"}
ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientInfo": CLIENT,
    "io.modelcontextprotocol/clientCapabilities": {},
}
SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"
IN_FLIGHT = 32
IP_BIND_ADDRESS_NO_PORT = 24


def message(number, method, params):
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


def post(port, body, headers="", path="/mcp"):
    head = (
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
        f"Accept: application/json, text/event-stream\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def modern_post(port, number, method, params, headers=""):
    headers += f"MCP-Protocol-Version: {MODERN}\r\nMcp-Method: {method}\r\n"
    if name := params.get("uri") or params.get("name"):
        headers += f"Mcp-Name: {name}\r\n"
    return post(port, orjson.dumps(message(number, method, params | {"_meta": ENVELOPE})), headers)


def bearer(token):
    return f"Authorization: Bearer {token}\r\n"


def notification(kind, number, **params):
    params["_meta"] = {SUBSCRIPTION: number}
    return {"jsonrpc": "2.0", "method": f"notifications/{kind}", "params": params}


def result_of(number, body):
    reply = orjson.loads(body)
    if reply.get("id") != number or "result" not in reply:
        raise Failure(f"request {number} was answered with {body!r:.300}")
    return reply["result"]


class Connections:
    """Sockets to one port. Each feeds an HTTP parser, which calls its owner back."""

    def __init__(self, port):
        self.port = port
        self.epoll = select.epoll()
        self.open = {}

    def connect(self, owner, source="127.0.0.1"):
        sock = socket.socket()
        # A reset on close leaves no TIME_WAIT entries to slow the next contender down.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
        sock.bind((source, 0))
        sock.connect(("127.0.0.1", self.port))
        self.epoll.register(sock, select.EPOLLIN)
        self.open[sock.fileno()] = sock, httptools.HttpResponseParser(owner)
        return sock

    def poll(self, timeout):
        ready = self.epoll.poll(timeout)
        for descriptor, _ in ready:
            sock, parser = self.open[descriptor]
            data = sock.recv(65536)
            if not data:
                raise Failure("it closed a connection")
            parser.feed_data(data)
        return bool(ready)

    def progress(self, awaited):
        if not self.poll(PATIENCE):
            raise Failure(f"no {awaited} for {PATIENCE} s")

    def close(self):
        for sock, _ in self.open.values():
            sock.close()
        self.epoll.close()


class Exchange:
    """One keep-alive connection, with one request at a time."""

    def __init__(self, caller):
        self.caller = caller
        self.sock = caller.connect(self)
        self.parser = caller.open[self.sock.fileno()][1]

    def send(self, number, request):
        self.number, self.chunks = number, []
        self.sock.sendall(request)

    def on_body(self, chunk):
        self.chunks.append(chunk)

    def on_message_complete(self):
        self.caller.replies.append((self.number, self.parser.get_status_code(), self.chunks, time.monotonic()))
        self.caller.idle.append(self)


class Caller(Connections):
    """Sends requests on idle connections, and keeps the replies to be checked once the clock has stopped."""

    def __init__(self, port, width):
        super().__init__(port)
        self.replies = []
        self.idle = deque(Exchange(self) for _ in range(width))

    def send(self, number, request):
        (self.idle.popleft() if self.idle else Exchange(self)).send(number, request)

    def finish(self):
        while len(self.idle) < len(self.open):
            self.progress("reply")

    def results(self):
        for number, status, chunks, _ in self.replies:
            body = b"".join(chunks)
            expect(status, 200, f"the status of {body!r:.300}")
            yield number, result_of(number, body)


class Listener:
    def __init__(self, crowd, number, uris):
        self.crowd, self.number, self.uris = crowd, number, uris
        self.frames, self.rest = [], b""

    def on_body(self, chunk):
        *lines, self.rest = (self.rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self.frames.append(line)
                self.crowd.received += 1

    def on_message_complete(self):
        self.crowd.ended = self.frames, self.rest

    def take(self):
        frames, self.frames = self.frames, []
        return [orjson.loads(frame[5:]) for frame in frames]


class Crowd(Connections):
    """Listeners. `received` counts frames as they arrive, and `due` those that should have."""

    def __init__(self, port, users=False):
        super().__init__(port)
        self.users = users
        self.listeners = []
        self.received = self.due = 0
        self.ended = None

    def request(self, number, uris):
        params = {"notifications": {"resourceSubscriptions": uris}}
        user = bearer(f"user{number}") if self.users else ""
        return modern_post(self.port, number, "subscriptions/listen", params, user)

    def listen(self, subscriptions):
        """Open a listen for each (id, URIs), and check its acknowledgement."""
        known = len(self.listeners)
        for number, uris in subscriptions:
            listener = self.new_listener(number, uris)
            # One source address has too few ports for the largest crowds.
            self.connect(listener, f"127.0.0.{1 + number // 5000}").sendall(self.request(number, uris))
            self.listeners.append(listener)
            self.wait(1, allowed_behind=IN_FLIGHT)
        self.wait(0)
        for listener in self.listeners[known:]:
            self.check_acknowledgement(listener)

    def new_listener(self, number, uris):
        return Listener(self, number, uris)

    def check_acknowledgement(self, listener):
        honoured = {"resourceSubscriptions": listener.uris}
        wanted = notification("subscriptions/acknowledged", listener.number, notifications=honoured)
        expect(listener.take(), [wanted], "the acknowledgement")

    def wait(self, frames, allowed_behind=0):
        self.due += frames
        # Keep-alives are traffic too, so only a frame counts as progress.
        seen, deadline = self.received, time.monotonic() + PATIENCE
        while self.received < self.due - allowed_behind:
            self.poll(1)
            if self.ended:
                raise Failure(f"a stream ended with {self.ended!r:.300}")
            if self.received > seen:
                seen, deadline = self.received, time.monotonic() + PATIENCE
            elif time.monotonic() > deadline:
                raise Failure(f"{self.due - self.received} frames never came")

    def hear(self, listeners, uris):
        """Wait until each of these listeners has one frame for each URI. Returns when the last came."""
        self.wait(len(listeners) * len(uris))
        arrived = time.monotonic()
        uris = sorted(uris)
        for listener in listeners:
            frames = sorted(listener.take(), key=lambda frame: frame.get("params", {}).get("uri", ""))
            wanted = [notification("resources/updated", listener.number, uri=uri) for uri in uris]
            expect(frames, wanted, "the frames")
        return arrived

    def check_silence(self):
        while self.poll(0):
            pass
        expect(self.received, self.due, "the number of frames")


class NchanListener(Listener):
    def on_headers_complete(self):
        self.crowd.received += 1


class NchanCrowd(Crowd):
    """Nchan acknowledges with its response headers, and sends every listener the same id."""

    def request(self, number, uris):
        (uri,) = uris
        return f"GET /listen?{uri} HTTP/1.1\r\nHost: bench\r\nAccept: text/event-stream\r\n\r\n".encode()

    def new_listener(self, number, uris):
        return NchanListener(self, 1000, uris)

    def check_acknowledgement(self, listener):
        expect(listener.take(), [], "the frames before any event")


class HttpSession:
    """Requests over HTTP, in the current revision until `initialize` is called."""

    def __init__(self, port, headers="", width=IN_FLIGHT):
        self.port, self.headers, self.width = port, headers, width
        self.legacy = False

    def encode(self, number, method, params):
        if self.legacy:
            return post(self.port, orjson.dumps(message(number, method, params)), self.headers)
        return modern_post(self.port, number, method, params, self.headers)

    def initialize(self):
        hello = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": CLIENT}
        response, body = self.round_trip(post(self.port, orjson.dumps(message(0, "initialize", hello))))
        expect(result_of(0, body)["protocolVersion"], LEGACY, "the revision")
        self.legacy = True
        self.headers += f"MCP-Protocol-Version: {LEGACY}\r\n"
        if session := response.getheader("mcp-session-id"):
            self.headers += f"Mcp-Session-Id: {session}\r\n"
        done = orjson.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"})
        expect(self.round_trip(post(self.port, done, self.headers))[0].status, 202, "the status")

    def round_trip(self, request, read=HTTPResponse.read):
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE) as sock:
            sock.sendall(request)
            with HTTPResponse(sock) as response:
                response.begin()
                return response, read(response)

    def call(self, method, params):
        return result_of(0, self.round_trip(self.encode(0, method, params))[1])

    def load(self, requests, seconds, meter):
        """Keep `width` requests in flight. Returns the meter's advance and the results by id."""
        with closing(Caller(self.port, self.width)) as caller:
            before = meter()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                while caller.idle:
                    number, method, params = next(requests)
                    caller.send(number, self.encode(number, method, params))
                caller.progress("reply")
            caller.finish()
            return meter() - before, list(caller.results())


class StdioSession:
    def __init__(self, process):
        self.input, self.output = process.stdin.fileno(), process.stdout.fileno()

    def load(self, requests, seconds, meter):
        before = meter()
        numbers, chunks, answered = [], [], 0
        deadline = time.monotonic() + seconds
        while (sending := time.monotonic() < deadline) or answered < len(numbers):
            while sending and len(numbers) - answered < IN_FLIGHT:
                number, method, params = next(requests)
                os.write(self.input, orjson.dumps(message(number, method, params | {"_meta": ENVELOPE})) + b"\n")
                numbers.append(number)
            ready, _, _ = select.select([self.output], [], [], PATIENCE)
            if not (chunk := ready and os.read(self.output, 65536)):
                raise Failure("no reply on stdout")
            chunks.append(chunk)
            answered += chunk.count(b"\n")
        used = meter() - before
        lines = sorted(b"".join(chunks).splitlines(), key=lambda line: orjson.loads(line).get("id") or 0)
        return used, [(number, result_of(number, line)) for number, line in zip(numbers, lines, strict=True)]
