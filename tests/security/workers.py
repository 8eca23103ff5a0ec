"""One `serve` worker and one plain uvicorn worker in the same cluster, since their HTTP paths differ."""

import json
import secrets
import socket
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from mcp_cluster.protocol.client import encode_request, request_headers
from mcp_cluster.testing import LocalCluster
from tests.support.processes import plain_uvicorn
from tests.support.schema import ROOT
from tests.support.wire import Reply

KINDS = ["serve", "uvicorn"]


@dataclass
class Pair:
    cluster: LocalCluster
    folder: Path
    origins: dict
    processes: dict

    def output(self, kind):
        return self.cluster.workers[0].output if kind == "serve" else (self.folder / "uvicorn.log").read_text()

    def flag(self, name, value):
        draft = self.folder / "draft"
        draft.write_text(value)
        draft.replace(self.folder / name)

    def count(self, name):
        path = self.folder / name
        return len(path.read_text()) if path.exists() else 0


@contextmanager
def pair(module, folder, redis_url=None, attribute="app", **env):
    env = {"FLAGS": str(folder)} | {name: str(value) for name, value in env.items()}
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(module, 1, redis_url=redis_url, env=env, cwd=ROOT))
        handlers = {"file": {"class": "logging.FileHandler", "filename": str(folder / "uvicorn.log")}}
        config = {"version": 1, "disable_existing_loggers": False, "handlers": handlers, "root": {"handlers": ["file"]}}
        logs = folder / "logs.json"
        logs.write_text(json.dumps(config))
        plain = stack.enter_context(plain_uvicorn(f"{module}:{attribute}", "--log-config", str(logs), env=cluster.env))
        [child] = psutil.Process(cluster.workers[0].process.pid).children()
        origins = {"serve": cluster.workers[0].origin, "uvicorn": plain.origin}
        yield Pair(cluster, folder, origins, {"serve": child, "uvicorn": psutil.Process(plain.pid)})


def someone():
    return secrets.token_hex(6)


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=20)


def head(headers, target="POST /mcp"):
    lines = [f"{target} HTTP/1.1", "Host: localhost", *(f"{k}: {v}" for k, v in headers.items() if v is not None)]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def raw_request(method, params=None, headers=None):
    params = params or {}
    body = encode_request(1, method, params)
    standard = request_headers(method, params.get("uri", params.get("name")))
    return head(standard | {"Content-Length": len(body)} | (headers or {})) + body


def read_reply(connection):
    response = HTTPResponse(connection)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def exchange(url, data):
    with connect(url) as connection:
        connection.sendall(data)
        return read_reply(connection)
