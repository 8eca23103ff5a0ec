"""Publishing on a fixed schedule. A late publish keeps the time at which it was due, so a stall shows as latency."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from mcp_cluster.events.errors import PublishError
from mcp_cluster.loadtest.histogram import Histogram
from mcp_cluster.loadtest.plan import CannotRun, Publish
from mcp_cluster.loadtest.tally import Message

_MOST_IN_A_TRIP = 5000
_MOST_CAUSES = 10


class Publishing(threading.Thread):
    """Each round trip takes all that is due, and the generators hear of it before the bus does."""

    def __init__(
        self, schedule: Iterator[Publish], send: Callable[[list[int]], None], tell: Callable[[Message], None]
    ) -> None:
        super().__init__(daemon=True)
        self._schedule = schedule
        self._send = send
        self._tell = tell
        self.stop = threading.Event()
        self.complete = False
        self.succeeded = 0
        self.failures: Counter[str] = Counter()
        self.trips = Histogram()
        self.own_lag = Histogram()
        """How late publishes left, waiting for the bus aside."""
        self.cpu_seconds = 0.0

    def run(self) -> None:
        start = free_at = time.monotonic()
        coming = next(self._schedule, None)
        while coming and not self.stop.wait(max(0.0, start + coming[0] - time.monotonic())):
            now = time.monotonic()
            due: list[Publish] = []
            while coming and start + coming[0] <= now and len(due) < _MOST_IN_A_TRIP:
                due.append((start + coming[0], coming[1]))
                coming = next(self._schedule, None)
            if due:
                try:
                    self._make_trip(due, free_at)
                except CannotRun:  # The main thread meets the same dead generator, and reports it.
                    return
                free_at = time.monotonic()
                self.cpu_seconds = time.thread_time()
        self.complete = coming is None

    def _make_trip(self, due: list[Publish], free_at: float) -> None:
        self._tell(due)
        left_at = time.monotonic()
        for when, _ in due:
            self.own_lag.add(left_at - max(when, free_at))
        try:
            self._send([number for _, number in due])
        except PublishError as error:
            self._tell("failed")
            known = str(error) in self.failures or len(self.failures) < _MOST_CAUSES
            self.failures[str(error) if known else "other causes"] += len(due)
        else:
            self.succeeded += len(due)
            self.trips.add(time.monotonic() - left_at, len(due))
