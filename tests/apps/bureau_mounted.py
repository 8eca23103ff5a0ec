"""The bureau, mounted in other applications behind their middleware."""

from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount

import tests.apps.bureau  # noqa: F401
from mcp_cluster import Mcp


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-host"] = "stamped"
    return response


MIDDLEWARE = [Middleware(GZipMiddleware, minimum_size=1), Middleware(BaseHTTPMiddleware, dispatch=stamp)]


@asynccontextmanager
async def own_lifespan(app):
    async with Mcp.lifespan():
        yield {"theirs": 1}


def starlette(lifespan=None):
    return Starlette(routes=[Mount("/ai", Mcp.asgi())], middleware=MIDDLEWARE, lifespan=lifespan)


def fastapi(lifespan=None):
    from fastapi import FastAPI

    app = FastAPI(middleware=MIDDLEWARE, lifespan=lifespan)
    app.mount("/ai", Mcp.asgi())
    return app


def starlette_with_lifespan():
    return starlette(Mcp.lifespan)


def fastapi_with_lifespan():
    return fastapi(own_lifespan)
