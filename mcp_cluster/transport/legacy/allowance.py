"""A bound on the bytes that one caller can keep in Redis."""

from math import ceil
from time import monotonic

from mcp_cluster.declare.request import Caller
from mcp_cluster.protocol.errors import retry_later
from mcp_cluster.settings import Settings

_LIMIT = "session_bytes_per_caller"


class Allowance:
    """A bucket for each caller on this worker, which fills again in the time that stored bytes take to expire."""

    def __init__(self, settings: Settings, lifetime: float) -> None:
        self._settings = settings
        self._lifetime = lifetime
        self._full_at: dict[tuple[str, str], float] = {}
        self._next_prune = 0.0

    def charge(self, caller: Caller, size: float, *, overdraft: bool = False) -> None:
        """An `overdraft` may take a second bucket, so that what is new is refused before what exists is given up."""
        now = monotonic()
        if now > self._next_prune:
            self._next_prune = now + 10
            self._full_at = {key: at for key, at in self._full_at.items() if at > now}
        key = (caller.subject, "") if caller.identity else ("", caller.address)
        full_at = (
            max(self._full_at.get(key, 0.0), now) + self._lifetime * size / self._settings.session_bytes_per_caller
        )
        if (excess := full_at - now - self._lifetime * (1 + overdraft)) > 0:
            raise retry_later(429, f"Your sessions store too much ({self._settings.limit(_LIMIT)}).", ceil(excess))
        self._full_at[key] = full_at
