"""A run over time, in a bounded number of spans: when they run out, neighbours are joined."""

from dataclasses import dataclass

from mcp_cluster.loadtest.histogram import Histogram

_MOST_SPANS = 160


@dataclass(slots=True)
class Span:
    start: float
    end: float
    frames: int
    publishes: int
    open: int
    """The fewest seen."""
    latency: Histogram

    def extend(self, later: "Span") -> "Span":
        self.end = later.end
        self.frames += later.frames
        self.publishes += later.publishes
        self.open = min(self.open, later.open)
        self.latency.merge(later.latency)
        return self


class Timeline:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._samples_a_span = 1
        self._samples = 0

    def add(self, sample: Span) -> None:
        if self._samples % self._samples_a_span:
            self.spans[-1].extend(sample)
        else:
            if len(self.spans) == _MOST_SPANS:
                self.spans = [a.extend(b) for a, b in zip(self.spans[::2], self.spans[1::2], strict=True)]
                self._samples_a_span *= 2
            self.spans.append(sample)
        self._samples += 1
