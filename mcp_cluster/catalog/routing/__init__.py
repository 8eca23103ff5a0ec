"""From a URI to what serves it, and to the one identity that read, listen and publish share."""

from mcp_cluster.catalog.routing.errors import RouteError, UnsafeUriError
from mcp_cluster.catalog.routing.router import Router

__all__ = ["RouteError", "Router", "UnsafeUriError"]
