"""A server for stdio and for mounting, which prints wherever it can."""

import asyncio
import os
import subprocess
import sys

from mcp_cluster import Identity, Mcp, McpRequest, McpResponse, Prompt, PromptArgument, Resource, Server, Service

print("printed at import")


def say(text):
    print(text, file=sys.stderr, flush=True)


class Drawer:
    pass


async def open_drawer():
    say("drawer opened")
    yield Drawer()
    await asyncio.sleep(0.01)
    say("drawer closed")


class NoteResource(Resource):
    uri_template = "notes://{id}{?times}"

    async def handle(self, id: str, drawer: Drawer, times: str = "1"):
        return McpResponse.text(id * int(times))


class TouchResource(Resource):
    uri_template = "bureau://touch/{id}"

    async def handle(self, id: str):
        await Mcp.resourceUpdated(BureauServer, NoteResource.uriFor(id=id))
        return McpResponse.text("touched")


class NoisyResource(Resource):
    uri = "bureau://noisy"

    def handle(self):
        print("printed by a handler")
        print("printed to the original", file=sys.__stdout__, flush=True)
        os.write(1, b"written to the descriptor\n")
        subprocess.run("echo printed by a child; cat", shell=True, check=True)
        return McpResponse.text(f"read {sys.stdin.read()!r}")


class WaitingResource(Resource):
    uri_template = "bureau://wait/{seconds}"

    async def handle(self, seconds: str):
        say("waiting")
        try:
            await asyncio.sleep(float(seconds))
        except asyncio.CancelledError:
            say("cancelled")
            raise
        return McpResponse.text("waited")


class OwnerResource(Resource):
    uri = "bureau://owner"

    def authorize(self, request: McpRequest):
        return request.identity is not None

    async def handle(self, request: McpRequest):
        return McpResponse.text(request.identity.subject)


class MemoPrompt(Prompt):
    arguments = (PromptArgument("to", required=True),)

    async def handle(self, to: str):
        return McpResponse.text(f"Write to {to}.")

    async def complete(self):
        return ["kim"]


class BureauServer(Server):
    name = "Bureau"
    resources = (NoteResource, TouchResource, NoisyResource, WaitingResource, OwnerResource)
    prompts = (MemoPrompt,)
    services = (Service(Drawer, open_drawer),)
    list_changed = True
    resource_subscriptions = True


Mcp.web("/mcp", BureauServer)
Mcp.local("bureau", BureauServer, identity=Identity("kim"))
