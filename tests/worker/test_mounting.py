"""`Mcp.asgi()` inside Starlette and FastAPI."""

import gzip
import json
import secrets
import signal

import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.testclient import TestClient

from mcp_cluster import McpApp, Service
from mcp_cluster.protocol.client import encode_request, request_headers
from tests.support.declaring import resource, server
from tests.support.processes import plain_uvicorn
from tests.support.wire import Stream, call, fetch

GZIP = {"Accept-Encoding": "gzip"}


@pytest.mark.parametrize("host", ["starlette", "fastapi", "starlette_with_lifespan", "fastapi_with_lifespan"])
def test_a_mounted_app_reads_listens_drains_and_cleans_up_behind_middleware(host, redis_url, capfd):
    env = {"MCP_REDIS_URL": redis_url, "MCP_NAMESPACE": host, "MCP_SECRET_KEY": secrets.token_hex(32)}
    with plain_uvicorn(f"tests.apps.bureau_mounted:{host}", "--factory", env=env) as process:
        url = f"{process.origin}/ai/mcp"
        assert ("drawer opened" in capfd.readouterr().err) == ("lifespan" in host)
        with Stream(url, "notes://1", headers=GZIP) as stream:
            assert stream.response.headers["x-host"] == "stamped"
            assert call(url, "resources/read", {"uri": "notes://1"}).result["contents"][0]["text"] == "1"
            packed = fetch(url, *read_request("notes://2", GZIP))
            assert json.loads(gzip.decompress(packed.body))["result"]["contents"][0]["text"] == "2"
            job = McpApp(redis_url=redis_url, namespace=host)
            for _ in range(3):
                job.blocking.resourceUpdated("Bureau", "notes://1")
                assert stream.next_uri() == "notes://1"
            process.terminate()
            assert stream.end_reason() == "shutdown"
        assert process.wait(10) in (0, -signal.SIGTERM)
    log = capfd.readouterr().err
    assert "drawer closed" in log
    assert "Traceback" not in log


def read_request(uri, headers=None):
    return encode_request(1, "resources/read", {"uri": uri}), request_headers("resources/read", uri) | (headers or {})


def read(client, path):
    body, headers = read_request("r://a")
    response = client.post(path, content=body, headers=headers, follow_redirects=False)
    assert response.status_code == 200, response.text
    return response.json()["result"]["contents"][0]["text"]


class Pool:
    pass


def mounted(host, log, *, lifespan, prefix="/ai", path="/mcp"):
    async def open_pool():
        log.append("open")
        yield Pool()
        log.append("close")

    def handle(self, pool: Pool):
        return log[-1]

    mcp = McpApp(redis_url="memory://")
    mcp.web(path, server(resource("r://a", handle=handle), services=[Service(Pool, open_pool)]))
    app = host(lifespan=mcp.lifespan if lifespan else None)
    app.mount(prefix, mcp.asgi())
    return app


@pytest.mark.parametrize("host", [Starlette, FastAPI])
@pytest.mark.parametrize("lifespan", [True, False])
def test_starlettes_test_client_starts_and_stops_the_worker_each_time(host, lifespan):
    log = []
    app = mounted(host, log, lifespan=lifespan)
    for _ in range(2):
        with TestClient(app) as client:
            assert read(client, "/ai/mcp") == read(client, "/ai/mcp/") == "open"
    assert log == ["open", "close"] * 2


@pytest.mark.parametrize("lifespan", [True, False])
def test_starlettes_test_client_works_without_its_with_block(lifespan):
    """Then each request has an event loop of its own."""
    log = []
    client = TestClient(mounted(FastAPI, log, lifespan=lifespan))
    assert read(client, "/ai/mcp") == read(client, "/ai/mcp") == "open"
    assert log == ["open", "close"] * 2


@pytest.mark.parametrize(("prefix", "path", "url"), [("/", "/mcp", "/mcp"), ("/mcp", "/", "/mcp/")])
def test_the_url_is_the_mount_and_then_the_registered_path(prefix, path, url):
    with TestClient(mounted(FastAPI, [], lifespan=True, prefix=prefix, path=path)) as client:
        assert read(client, url) == "open"
