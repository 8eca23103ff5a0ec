"""The shop and its vitals, in each way that it can be hosted."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount

import tests.apps.shop  # noqa: F401
from mcp_cluster import Mcp
from tests.apps.vitals import VitalsServer

Mcp.web("/vitals", VitalsServer)

uvicorn = Mcp.asgi()
mount = Starlette(routes=[Mount("/api", Mcp.asgi())])
middleware = Starlette(
    routes=[Mount("/api", Mcp.asgi())],
    middleware=[Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))],
    lifespan=Mcp.lifespan,
)
