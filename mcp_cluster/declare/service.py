from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Service:
    """An object that is injected wherever a parameter has the type `provides`.

    `factory` defaults to that class. It may be a function or a generator, sync or async, and is injected too. What
    follows a generator's `yield` is its clean-up.
    """

    provides: Any
    factory: Callable[..., Any] | None = None
    scope: Literal["worker", "request"] = "worker"
