from typing import Any

from mcp_cluster.protocol.uri import UriError


class RouteError(ValueError):
    """A declaration that cannot be routed. In a clash, `other` is the target that came first."""

    def __init__(self, message: str, other: Any = None) -> None:
        super().__init__(message)
        self.other = other


class UnsafeUriError(UriError):
    """A URI that `target` would serve, but for a value that could lead out of a folder."""

    def __init__(self, message: str, target: Any) -> None:
        super().__init__(message)
        self.target = target


class MatchError(RuntimeError):
    """A hand-written `match` failed. That is the server's fault, not the URI's."""
