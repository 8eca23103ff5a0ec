import asyncio

import pytest

from mcp_cluster import ConfigurationError, Identity, McpApp, McpRequest, McpResponse, Service, Tool
from mcp_cluster.testing import Client
from tests.support.declaring import CheckedClient, next_uri, refusal, resource, server, serving

NOTES = server(resource("notes://{id}"))


async def test_handlers_see_the_given_identity_and_headers():
    def handle(self, request: McpRequest):
        return f"{request.identity.subject} {request.headers['x-tenant']}"

    async with serving(resource("r://a", handle=handle), identity=Identity("kim"), headers={"X-Tenant": "7"}) as client:
        assert await client.text("r://a") == "kim 7"


async def test_a_given_service_takes_the_place_of_the_servers_own():
    class Database:
        def __init__(self):
            raise ConnectionError

    class Store:
        def __init__(self, database: Database):
            self.database = database

    def handle(self, store: Store):
        return store.database

    app, real = McpApp(), server(resource("r://a", handle=handle), services=(Database, Store))
    async with CheckedClient(real, services=[Service(Database, lambda: "fake")], app=app) as client:
        assert await client.text("r://a") == "fake"
        async with client.listen("r://a") as subscription:
            await app.resourceUpdated(real, "r://a")
            assert await next_uri(subscription) == "r://a"


async def test_publishing_reaches_every_open_client_and_the_real_bus_only_afterwards():
    app = McpApp()
    async with Client(NOTES, app=app) as first, first.listen("notes://1") as one:
        async with Client(NOTES, app=app) as second, second.listen("notes://1") as two:
            await asyncio.to_thread(app.blocking.resourceUpdated, NOTES, "notes://1")
            assert await next_uri(one) == await next_uri(two) == "notes://1"
        await app.resourceUpdated(NOTES, "notes://1")
        assert await next_uri(one) == "notes://1"
        with pytest.raises(TimeoutError):
            await one.next(0.01)
    with pytest.raises(ConfigurationError, match="MCP_REDIS_URL"):
        await app.resourceUpdated(NOTES, "notes://1")


async def test_a_listen_shows_its_end():
    app = McpApp()
    async with Client(NOTES, app=app, identity=Identity("kim")) as client, client.listen("notes://1") as subscription:
        await app.endStreams("kim")
        assert (await subscription.next())["result"]["_meta"]["mcp-cluster/endReason"] == "revoked"


async def test_progress_and_logs_are_kept():
    class CountTool(Tool):
        async def handle(self):
            yield McpResponse.progress(1, 2)
            yield McpResponse.log("half", "debug")
            yield McpResponse.text("done")

    async with serving(CountTool) as client:
        await client.callTool("count")
    assert [each["method"] for each in client.notifications] == ["notifications/progress", "notifications/message"]


async def test_the_real_limits_apply():
    async with Client(NOTES, max_body_bytes=500) as client:
        assert "MCP_MAX_BODY_BYTES=500" in (await refusal(client.readResource("notes://" + "a" * 500))).message
        assert await client.readResource("notes://a")
