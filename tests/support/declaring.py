"""Short ways to declare a server and to talk to it in process."""

import pytest

from mcp_cluster import McpError, McpResponse, Prompt, Resource, Server, Tool
from mcp_cluster.testing import Client
from tests.support.schema import check_message


class CheckedClient(Client):
    """Holds each result to the protocol's schema."""

    async def request(self, method, params=None):
        result = await super().request(method, params)
        check_message(method, {"result": result})
        return result

    async def text(self, uri):
        [content] = (await self.readResource(uri))["contents"]
        return content["text"]


async def _echo(self, **variables):
    return McpResponse.structured(variables)


def resource(address, class_name="Sample", **fields):
    """By default it answers with its variables."""
    fields = {"uri_template" if "{" in address else "uri": address, "handle": _echo, **fields}
    return type(class_name, (Resource,), fields)


def prompt(class_name="Sample", **fields):
    return type(class_name, (Prompt,), {"handle": _echo, **fields})


def server(*items, **fields):
    families = {"resources": Resource, "prompts": Prompt, "tools": Tool}
    declared = {name: tuple(each for each in items if issubclass(each, base)) for name, base in families.items()}
    return type("SampleServer", (Server,), {"resource_subscriptions": True, **declared, **fields})


def serving(*items, **options):
    return CheckedClient(server(*items), **options)


async def refusal(request):
    with pytest.raises(McpError) as caught:
        await request
    return caught.value


async def next_uri(subscription):
    return (await subscription.next(20))["params"]["uri"]
