"""The official Python client, in both eras, through a round-robin proxy and on stdio."""

import asyncio
import sys
from contextlib import AsyncExitStack

import pytest
from mcp import Client, StdioServerParameters, types

from tests.hosts.proxy import round_robin
from tests.support.processes import run_cli
from tests.support.schema import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*2026-07-28")


@pytest.fixture(params=["nginx", "stdio"])
def address(request, desk):
    if request.param == "stdio":
        arguments = ["-m", "mcp_cluster", "stdio", "tests.apps.desk", "desk"]
        yield StdioServerParameters(command=sys.executable, args=arguments, env=desk.env, cwd=ROOT)
    else:
        with round_robin(desk.workers) as proxy:
            yield proxy.url
            assert proxy.ports_used() == {worker.port for worker in desk.workers}


@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_it_reads_calls_answers_and_hears_a_job(desk, address, mode, version):
    updates = asyncio.Queue()

    async def on_message(message):
        if isinstance(message, types.ResourceUpdatedNotification):
            updates.put_nowait(message.params)

    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async with AsyncExitStack() as stack:
        client = Client(address, mode=mode, message_handler=on_message, elicitation_callback=answer)
        await stack.enter_async_context(client)
        assert client.protocol_version == version
        assert (await client.read_resource("notes://1")).contents[0].text == "Note 1."
        assert [tool.name for tool in (await client.list_tools()).tools] == ["count", "echo", "greet", "wait"]
        assert (await client.call_tool("echo", {"count": 3})).structured_content == {"count": 3}
        assert (await client.call_tool("greet")).content[0].text == "Hello, Ada."
        assert (await client.get_prompt("greet")).messages[0].content.text == "Hello, Ada."
        assert (await client.read_resource("desk://greeting")).contents[0].text == "Hello, Ada."

        if mode == "legacy":
            await client.subscribe_resource("notes://1")
            next_update = updates.get
        else:
            next_update = (
                await stack.enter_async_context(client.listen(resource_subscriptions=["notes://1"]))
            ).__anext__
        # A session's stream may announce a subscription once as it opens, so one update would prove nothing.
        job = await asyncio.to_thread(run_cli, "publish", "Desk", "notes://1", env=desk.env)
        assert job.returncode == 0, job.stderr
        assert (await asyncio.wait_for(next_update(), 20)).uri == "notes://1"
        await desk.mcp.resourceUpdated("Desk", "notes://1")
        assert (await asyncio.wait_for(next_update(), 20)).uri == "notes://1"
