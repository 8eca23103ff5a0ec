"""Guarded servers. A token is its holder's name, and a file in $FLAGS steers how that holder is treated."""

import asyncio
import os
import time
from contextvars import ContextVar
from pathlib import Path

from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.routing import Mount

from mcp_cluster import Identity, JwtVerifier, Mcp, McpRequest, McpResponse, Resource, Server, Service

FLAGS = Path(os.environ["FLAGS"])
FAILURES = {"raise": RuntimeError, "exit": SystemExit, "cancel": asyncio.CancelledError}

seen = ContextVar("seen", default=None)
verified = ContextVar("verified", default=None)


def flag(name):
    try:
        return (FLAGS / name).read_text()
    except FileNotFoundError:
        return ""


def record(name):
    with (FLAGS / name).open("a") as file:
        file.write("x")


def verdict(name):
    if flag(name) in FAILURES:
        raise FAILURES[flag(name)]
    return {"deny": False, "truthy": "yes"}.get(flag(name), True)


def wait(name):
    if flag(name) == "hang":
        record(f"{name}.hung")
    while flag(name) == "hang":
        time.sleep(0.25)


async def wait_async(name):
    if flag(name) == "hang":
        record(f"{name}.hung")
    while flag(name) == "hang":
        await asyncio.sleep(0.25)


def identity_of(token):
    if verified.get() not in (None, token):
        record("leaks")
    verified.set(token)
    subject, _, expires_at = token.partition("~")
    name = f"token.{subject}"
    if (found := verdict(name)) is not True:
        return found or None
    return Identity(
        subject, "other" if flag(name) == "narrow" else "read", {}, float(expires_at) if expires_at else None
    )


async def verify(token):
    await wait_async(f"token.{token}")
    return identity_of(token)


def verify_blocking(token):
    wait(f"token.{token}")
    return identity_of(token)


class Ledger:
    owner = None


def open_ledger():
    record("ledgers.opened")
    yield Ledger()
    record("ledgers.closed")


def judge(request, ledger=None):
    subject = request.identity.subject
    if seen.get() not in (None, subject) or (ledger and ledger.owner not in (None, subject)):
        record("leaks")
    if verified.get() not in (None, request.headers["authorization"].split()[1]):
        record("leaks")
    if seen.get() is None:
        record(f"fresh.{subject}")
    seen.set(subject)
    if ledger:
        ledger.owner = subject
    return verdict(f"hook.{subject}")


class Named(Resource):
    async def handle(self, request: McpRequest):
        return McpResponse.text(request.identity.subject if request.identity else "nobody")


class Open(Named):
    uri_template = "open://{id}"


class Blocking(Named):
    uri_template = "def://{id}"

    def authorize(self, request: McpRequest):
        wait(f"hook.{request.identity.subject}")
        return judge(request)


class Async(Named):
    uri_template = "async://{id}"

    async def authorize(self, request: McpRequest):
        await wait_async(f"hook.{request.identity.subject}")
        await asyncio.sleep(0)
        return judge(request)


class Served(Named):
    uri_template = "served://{id}"

    def authorize(self, request: McpRequest, ledger: Ledger):
        wait(f"hook.{request.identity.subject}")
        return judge(request, ledger)


class Vault(Server):
    resources = (Open, Blocking, Async, Served)
    services = (Service(Ledger, open_ledger, "request"),)
    resource_subscriptions = True


class Annex(Server):
    resources = (Open,)
    resource_subscriptions = True


class CookieUsers(AuthenticationBackend):
    async def authenticate(self, connection):
        if name := connection.cookies.get("user"):
            return AuthCredentials(["read"]), SimpleUser(name)
        return None


async def identify(connection):
    if connection.user.is_authenticated and verdict(f"token.{connection.user.username}"):
        return Identity(connection.user.username, connection.auth.scopes)
    return None


Mcp.web("/mcp", Vault, auth=verify, scopes=["read"], authorization_servers=["https://login.example"])
Mcp.web("/blocking", Annex, auth=verify_blocking, scopes=["read"])
Mcp.web("/either", Annex, auth=verify, allow_anonymous=True)
Mcp.web("/hosted", Annex, identify=identify, scopes=["read"])
if jwks_url := os.environ.get("JWKS_URL"):
    Mcp.web("/jwt", Annex, auth=JwtVerifier(issuer="https://login.example", audience="annex", jwks_url=jwks_url))

app = Mcp.asgi()
host = Starlette(
    routes=[Mount("/api", app)], middleware=[Middleware(AuthenticationMiddleware, CookieUsers())], lifespan=Mcp.lifespan
)
