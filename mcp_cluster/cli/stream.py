"""One listen stream, read with blocking I/O."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

import click
import orjson

from mcp_cluster.protocol.client import encode_request, request_headers
from mcp_cluster.protocol.jsonrpc import Json
from mcp_cluster.protocol.text import printable

_METHOD = "subscriptions/listen"


def read_stream(url: str, params: Json, headers: Mapping[str, str], timeout: float) -> Iterator[Json]:
    """Give each message. `timeout` bounds any silence, keep-alives aside, and ends in a TimeoutError."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must look like http://127.0.0.1:8000/mcp")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(parts.hostname, parts.port, timeout=timeout)) as connection:
            target = parts._replace(scheme="", netloc="", fragment="").geturl() or "/"
            connection.request(
                "POST", target, encode_request(1, _METHOD, params), {**request_headers(_METHOD), **headers}
            )
            response = connection.getresponse()
            if not response.getheader("content-type", "").startswith("text/event-stream"):
                raise click.ClickException(f"HTTP {response.status}: {printable(_cause(response.read(2000)))}")
            for line in response:
                if line.startswith(b"data:") and line[5:].strip():
                    yield orjson.loads(line[5:])
    except TimeoutError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        raise click.ClickException(f"Listening to {printable(url)} failed: {printable(error)}") from None


def _cause(body: bytes) -> object:
    with suppress(ValueError, LookupError, TypeError):
        return orjson.loads(body)["error"]["message"]
    return body.decode(errors="replace")
