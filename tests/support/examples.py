"""Runs one example of the docs, in a process that is its own."""

import os
import sys
from importlib import import_module

import pytest

from mcp_cluster import Server, compile_server


def run(path, log):
    output = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["MCP_REDIS_URL"] = "memory://"
    os.chdir(path.parent)
    sys.path.insert(0, str(path.parent))
    names = vars(import_module(path.stem))
    for value in list(names.values()):
        if isinstance(value, type) and issubclass(value, Server) and value.__module__ == path.stem:
            compile_server(value)
    if any(name.startswith("test_") for name in names):
        options = ["--disable-plugin-autoload", "-p", "anyio", "-o", "anyio_mode=auto", "--assert=plain"]
        sys.exit(int(pytest.main(["-q", *options, path.name])))
