"""Two servers on one app. A token is its holder's name."""

import time
from pathlib import Path

from mcp_cluster import (
    CacheHint,
    Identity,
    Mcp,
    McpRequest,
    McpResponse,
    Prompt,
    PromptArgument,
    Resource,
    Server,
)


def wait_for_file(path):
    Path(f"{path}.waiting").touch()
    deadline = time.monotonic() + 60
    while not Path(path).exists() and time.monotonic() < deadline:
        time.sleep(0.01)


class AboutResource(Resource):
    uri = "shop://about"
    cache = CacheHint(ttl_ms=5000, scope="public")

    async def handle(self):
        return McpResponse.text("A shop.")


class OrderResource(Resource):
    uri_template = "orders://{id}"
    mime_type = "application/json"

    async def handle(self, id: str):
        return McpResponse.structured({"id": id})

    def complete(self, request: McpRequest):
        return [id for id in ("17", "18", "20") if id.startswith(request.params["argument"]["value"])]


class BrokenResource(Resource):
    uri = "shop://broken"

    def handle(self):
        raise RuntimeError("the password is hunter2")


class BlockingResource(Resource):
    uri_template = "shop://blocking{?handler,hook}"

    def authorize(self, hook: str | None = None):
        if hook:
            wait_for_file(hook)
        return True

    def handle(self, handler: str | None = None):
        if handler:
            wait_for_file(handler)
        return McpResponse.text("done")


class TouchResource(Resource):
    uri_template = "shop://touch/{id}"

    async def handle(self, id: str):
        await Mcp.resourceUpdated(ShopServer, OrderResource.uriFor(id=id))
        return McpResponse.text("touched")


class GreetPrompt(Prompt):
    arguments = (PromptArgument("name", required=True),)

    async def handle(self, name: str):
        return McpResponse.text(f"Greet {name}.")


class ShopServer(Server):
    name = "Shop"
    resources = (AboutResource, OrderResource, BrokenResource, BlockingResource, TouchResource)
    prompts = (GreetPrompt,)
    list_changed = True
    resource_subscriptions = True


class Item(Resource):
    async def handle(self):
        return McpResponse.text(self.uri)


class WarehouseServer(Server):
    name = "Warehouse"
    resources = (OrderResource, *(type(f"Item{n}", (Item,), {"uri": f"items://{n}"}) for n in range(1000)))
    resource_subscriptions = True


async def verify(token):
    return Identity(token)


Mcp.web("/mcp", ShopServer)
Mcp.web("/warehouse", WarehouseServer, auth=verify, allow_anonymous=True)
Mcp.local("shop", ShopServer)
