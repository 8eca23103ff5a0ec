"""The way that clients come. A listen's acknowledgement is small and its stream stays open, so a buffer holds it."""

import time
from collections.abc import Mapping

import click

from mcp_cluster.cli.checks import Finding
from mcp_cluster.cli.stream import read_stream
from mcp_cluster.protocol.client import listen_params
from mcp_cluster.protocol.frames import ACKNOWLEDGED

_ADDRESS = "Give the endpoint's full URL, as clients do. If it needs a token, add -H 'Authorization: Bearer ...'."
_PASS_STREAMS = (
    "Turn off response buffering and compression for this path, in every proxy, CDN and middleware on the way. "
    "In nginx: proxy_buffering off; proxy_http_version 1.1; gzip off;"
)


def time_acknowledgement(url: str, headers: Mapping[str, str], timeout: float) -> float | Finding:
    # An ordinary request comes first, so that a slow or absent server is not taken for a buffer.
    try:
        next(read_stream(url, {}, headers, timeout, "server/discover"), None)
    except TimeoutError:
        return Finding(f"The URL gave no reply within {timeout:g} s.", "Check that the proxy can reach the workers.")
    except click.ClickException as error:
        return Finding(f"The URL does not answer as an MCP server. {error.message}", _ADDRESS)
    started = time.perf_counter()
    try:
        first = next(read_stream(url, listen_params([], lists=True), headers, timeout), None)
    except TimeoutError:
        return Finding(
            f"Something buffers streams: a request was answered, but a listen's first message did not come within "
            f"{timeout:g} s. Clients would hear of changes late or never.",
            _PASS_STREAMS,
        )
    except click.ClickException as error:
        return Finding(
            f"A request was answered, but a listen was refused. {error.message}",
            "Read the workers' and the proxy's logs.",
        )
    if type(first) is not dict or first.get("method") != ACKNOWLEDGED:
        return Finding("A listen was not acknowledged, so something cuts or rewrites streams.", _PASS_STREAMS)
    return time.perf_counter() - started
