"""Tasks that a client may not cancel, because that could cut a commit short or part it from its publish."""

import asyncio
from contextlib import suppress
from typing import Any

_protected: dict[object, asyncio.Task[Any] | None] = {}


def protect(holder: object) -> None:
    """Protect the running task, if there is one, until `release`. Its deadline still holds."""
    with suppress(RuntimeError):
        _protected[holder] = asyncio.current_task()


def release(holder: object) -> None:
    _protected.pop(holder, None)


def is_protected(task: asyncio.Task[Any] | None) -> bool:
    return task in list(_protected.values())
