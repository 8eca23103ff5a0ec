from collections.abc import Iterator
from contextlib import contextmanager


class CompileError(ValueError):
    """Everything that is wrong with a server's declaration."""

    def __init__(self, server: str, faults: list[str]) -> None:
        super().__init__("\n  ".join([f"{server} cannot be compiled:", *(f"- {fault}" for fault in faults)]))
        self.faults = faults


class Faults:
    """Gathers faults, so that one run shows them all."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, owner: object, fault: object) -> None:
        line = f"{getattr(owner, '__name__', owner)}: {fault}"
        if line not in self.found:
            self.found.append(line)

    @contextmanager
    def of(self, owner: object) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as fault:
            self.add(owner, fault)
