"""A server for trying limits and odd input on, in a process with capped memory and time."""

import asyncio
import math
import os
import resource
import time
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from mcp_cluster import (
    Identity,
    InputRequest,
    InputRequiredResult,
    Mcp,
    McpRequest,
    McpResponse,
    Prompt,
    PromptArgument,
    Resource,
    Server,
    Tool,
)

resource.setrlimit(resource.RLIMIT_DATA, (int(os.environ.get("CAP_MIB", 384)) * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(os.environ.get("CAP_SECONDS", 60)),) * 2)


def record(name):
    with (Path(os.environ["FLAGS"]) / name).open("a") as file:
        file.write("x")


class Echo(Resource):
    uri_template = "echo://{text}{?page}"

    async def handle(self, text: str, page: Annotated[int, int] = 1):
        return McpResponse.text(text)

    async def complete(self):
        return ["a"]


class Sized(Resource):
    uri_template = "size://{size}"

    async def handle(self, size: Annotated[int, int]):
        return McpResponse.text("x" * size)


class Sleep(Resource):
    uri_template = "sleep://{seconds}"

    async def handle(self, seconds: Annotated[float, float]):
        await asyncio.sleep(seconds)
        return McpResponse.text("awake")


class BlockingSleep(Resource):
    uri_template = "block://{seconds}"

    def handle(self, seconds: Annotated[float, float]):
        time.sleep(seconds)
        return McpResponse.text("awake")


class Hold(Resource):
    uri_template = "hold://{name}"

    async def handle(self, name: str):
        record(f"{name}.began")
        try:
            yield McpResponse.progress(1)
            await asyncio.sleep(math.inf)
        except asyncio.CancelledError:
            record(f"{name}.cancelled")
            raise


class Fail(Resource):
    uri_template = "fail://{text}"

    async def handle(self, text: str):
        raise ValueError(text)


class Greet(Prompt):
    arguments = (PromptArgument("name", required=True),)

    async def handle(self, name: str):
        return McpResponse.text(name)


class Pair(BaseModel):
    a: int
    b: str = ""
    more: list[dict[str, int]] = []


class Repeat(Tool[Pair, Pair]):
    async def handle(self, input: Pair):
        yield McpResponse.progress(1, message=input.b)
        yield McpResponse.log(input.b)
        yield input


class Ask(Tool):
    async def handle(self, request: McpRequest):
        if request.request_state:
            return McpResponse.structured(dict(request.input_responses))
        return InputRequiredResult({"roots": InputRequest.roots()}, request_state=1)


class Limited(Server):
    resources = (Echo, Sized, Sleep, BlockingSleep, Hold, Fail)
    prompts = (Greet,)
    tools = (Repeat, Ask)
    resource_subscriptions = True
    list_changed = True


async def verify(token):
    return Identity(token)


Mcp.web("/mcp", Limited, auth=verify, allow_anonymous=True)
Mcp.local("limited", Limited)
app = Mcp.asgi()
