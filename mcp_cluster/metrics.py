"""Every instrument, as plain numbers that one event loop updates without locks."""

from bisect import bisect_left
from collections import Counter, defaultdict

BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


class Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.total += seconds


class Metrics:
    """One worker's totals. No label holds text that a client chose."""

    def __init__(self) -> None:
        self.requests: defaultdict[tuple[str, str, str], Histogram] = defaultdict(Histogram)
        """Latency by server, method and outcome: "ok", "cancelled" or a JSON-RPC error code."""
        self.refusals: Counter[int] = Counter()
        """Requests turned away before dispatch, by HTTP status."""
        self.frames = 0
        self.merged = 0
        self.unmatched_events = 0
        self.resyncs: Counter[str] = Counter()
        self.endings: Counter[str] = Counter()
        self.lag = Histogram()
        """From a publish, by the publisher's clock, to the end of the writes that it caused."""
        self.last_lag: float | None = None
