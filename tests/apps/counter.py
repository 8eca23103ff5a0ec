"""A number that a job raises, and a tool that leaves a line in a file each time it runs."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from mcp_cluster import Mcp, McpRequest, McpResponse, Resource, Server, Tool

FOLDER = Path(os.environ["COUNTER_FOLDER"])


def record(line):
    with (FOLDER / "runs").open("a") as runs:
        print(line, file=runs)


def crash_once(name):
    record(name)
    if name.startswith("crash") and (FOLDER / "runs").read_text().split().count(name) == 1:
        os.kill(os.getpid(), signal.SIGKILL)


class CountResource(Resource):
    uri = "counter://value"

    async def handle(self):
        return McpResponse.text(os.readlink(FOLDER / "value"))


class WorkerResource(Resource):
    uri_template = "counter://worker/{name}"

    async def handle(self, name: str, request: McpRequest):
        crash_once(name)
        return McpResponse.structured({"host": os.environ["COUNTER_HOST"], "headers": dict(request.headers)})


@dataclass
class Charge:
    name: str


class ChargeTool(Tool[Charge, Charge]):
    name = "charge"

    async def handle(self, input: Charge):
        crash_once(input.name)
        return input


class CounterServer(Server):
    name = "Counter"
    resources = (CountResource, WorkerResource)
    tools = (ChargeTool,)
    resource_subscriptions = True


Mcp.web("/mcp", CounterServer)
