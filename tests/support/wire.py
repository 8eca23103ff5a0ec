"""A plain HTTP client. Every message that it reads is checked against the protocol's schema."""

import json
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

from mcp_cluster.protocol.client import encode_request, listen_params, request_headers
from tests.support.schema import check_message

LISTEN = "subscriptions/listen"


def send(url, body=None, headers=None, verb="POST", timeout=20):
    """Give the open response. A header whose value is None is left out."""
    parts = urlsplit(url)
    connection = HTTPConnection(parts.hostname, parts.port, timeout=timeout)
    connection.request(verb, parts.path, body, {k: v for k, v in (headers or {}).items() if v is not None})
    socket = connection.sock
    response = connection.getresponse()
    response.connection, response.socket = connection, socket
    return response


@dataclass
class Reply:
    status: int
    headers: object
    body: bytes

    @classmethod
    def of(cls, response):
        try:
            return cls(response.status, response.headers, response.read())
        finally:
            response.connection.close()

    @property
    def messages(self):
        if self.headers.get("content-type", "").startswith("text/event-stream"):
            return [json.loads(line[5:]) for line in self.body.split(b"\n") if line.startswith(b"data:")]
        return [json.loads(self.body)] if self.body else []

    @property
    def result(self):
        assert "result" in self.messages[-1], self.body
        return self.messages[-1]["result"]

    @property
    def error(self):
        assert "error" in self.messages[-1], self.body
        return self.messages[-1]["error"]


def fetch(url, body=None, headers=None, verb=None):
    return Reply.of(send(url, body, headers, verb or ("GET" if body is None else "POST")))


def _request(url, method, params, headers, id, capabilities=None):
    name = params.get("uri", params.get("name"))
    all_headers = request_headers(method, name if isinstance(name, str) else None) | (headers or {})
    return send(url, encode_request(id, method, params, capabilities), all_headers)


def call(url, method, params=None, headers=None, id=1, capabilities=None):
    reply = Reply.of(_request(url, method, params or {}, headers, id, capabilities))
    for message in reply.messages:
        check_message(method, message)
    return reply


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Events:
    """An SSE response. A read that waits longer than the socket's timeout raises."""

    def __init__(self, response, method=LISTEN, version="2026-07-28"):
        assert response.status == 200, response.read()
        self.response = response
        self.keep_alives = 0
        self._method = method
        self._version = version

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.response.close()
        self.response.connection.close()

    def next(self):
        """The next message, or None at the end of the stream."""
        while line := self.response.readline():
            if line.startswith(b"data:"):
                message = json.loads(line[5:])
                check_message(self._method, message, self._version)
                return message
            self.keep_alives += line.startswith(b":")
        return None

    def next_uri(self):
        message = self.next()
        assert message and message.get("method") == "notifications/resources/updated", message
        return message["params"]["uri"]

    def uris_before(self, marker):
        """What arrives ahead of a URI that was published last. This is how a test shows that nothing else came."""
        return list(iter(self.next_uri, marker))

    def end_reason(self):
        while "result" not in (message := self.next()):
            pass
        assert self.next() is None
        return message["result"]["_meta"]["mcp-cluster/endReason"]


class Stream(Events):
    """An acknowledged listen."""

    def __init__(self, url, *uris, lists=False, headers=None, id=1):
        super().__init__(_request(url, LISTEN, listen_params(list(uris), lists), headers, id))
        self.acknowledgement = self.next()
        assert self.acknowledgement["method"] == "notifications/subscriptions/acknowledged"
        self.honoured = self.acknowledgement["params"]["notifications"]
