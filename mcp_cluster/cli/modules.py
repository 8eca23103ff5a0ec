"""Importing the module that registers the servers."""

import os
import sys
from importlib import import_module
from pathlib import Path

from mcp_cluster.app import Mcp, McpApp
from mcp_cluster.settings import MEMORY_URL, ConfigurationError, load_settings


def load_app(target: str) -> McpApp:
    """`target` is a module or a file, with `:name` after it for an McpApp other than `Mcp`."""
    name, _, attribute = target.strip().partition(":")
    root = Path.cwd()
    if name.endswith(".py") or "/" in name:
        path = Path(os.path.abspath(name.removesuffix(".py")))
        root = root if path.is_relative_to(root) and path != root else path.parent
        name = ".".join(path.relative_to(root).parts)
    sys.path.insert(0, str(root))
    if not name or name.startswith("."):
        raise ConfigurationError(f"{target!r} is not a module. Give one like app.routes, or a file.")
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise ConfigurationError(f"There is no module {name!r} in {root} or on the import path.") from None
        raise
    if attribute and not hasattr(module, attribute):
        raise ConfigurationError(f"The module {name} has no {attribute!r}.")
    candidates = [vars(module).get(attribute), Mcp, *vars(module).values()]
    for app in candidates:
        if isinstance(app, McpApp) and app._catalogs:
            return app
    raise ConfigurationError(f'{name} registers no server. Call Mcp.web("/mcp", YourServer) in it.')


def default_to_memory_bus() -> None:
    """For commands that run exactly one process."""
    if load_settings().redis_url is None:
        os.environ["MCP_REDIS_URL"] = MEMORY_URL
