from time import monotonic

from mcp_cluster.declare.request import Caller
from mcp_cluster.protocol.errors import retry_later
from mcp_cluster.settings import Settings


class RateLimiter:
    """A bucket for each caller on this worker, which holds one second's worth of calls."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cost = 1 / settings.rate_limit
        self._depth = max(1.0, self._cost)
        self._full_at: dict[tuple[str, str], float] = {}
        self._next_prune = 0.0

    def charge(self, caller: Caller) -> None:
        now = monotonic()
        if now > self._next_prune:
            self._next_prune = now + 10
            self._full_at = {key: at for key, at in self._full_at.items() if at > now}
        key = (caller.subject, "") if caller.identity else ("", caller.address)
        debt = max(self._full_at.get(key, 0.0) - now, 0.0) + self._cost
        if debt > self._depth + 1e-9:
            limit = self._settings.limit("rate_limit")
            raise retry_later(429, f"You are calling too often ({limit} a second).", int(debt - self._depth) + 1)
        self._full_at[key] = now + debt
