"""A server whose catalog, file limit and logging a test can choose through the environment."""

import logging
import os
import resource

from mcp_cluster import Mcp, McpRequest, McpResponse, Resource, Server

if limit := os.environ.get("FILE_LIMIT"):
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(limit), int(limit)))
if os.environ.get("OWN_LOGGING"):
    logging.basicConfig(format="own %(message)s")


class PidResource(Resource):
    uri_template = "ops://pid/{id}"
    description = os.environ.get("DESCRIPTION", "The worker's process id.")

    async def handle(self, id: str):
        return McpResponse.text(str(os.getpid()))


class FailingResource(Resource):
    uri = "ops://fail"

    async def handle(self, request: McpRequest):
        raise ValueError(f"{request.meta['text']} at {Mcp.settings.redis_url}")


class OpsServer(Server):
    name = "Ops"
    resources = (PidResource, FailingResource)
    resource_subscriptions = True


Mcp.web("/mcp", OpsServer)
Mcp.local("ops", OpsServer)
app = Mcp.asgi()
