"""Attributes that nearly have a name which the runtime reads.

A hook under the wrong name would let everybody in, and a flag would leave listeners without news.
"""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache

_HOOKS = ("shouldRegister", "authorize")
_ATTRIBUTES = ("mime_type", "uri_template", "list_changed", "resource_subscriptions", "resources", "prompts", "tools")


def _bare(name: str) -> str:
    return name.replace("_", "").lower()


_BY_BARE = {_bare(name): name for name in (*_HOOKS, *_ATTRIBUTES)}


@lru_cache(maxsize=1024)
def _meant_by(name: str) -> str | None:
    close = [] if name.startswith("_") else get_close_matches(_bare(name), _BY_BARE, 1, cutoff=0.88)
    return _BY_BARE[close[0]] if close else None


def misspellings(cls: type) -> Iterator[tuple[str, str]]:
    """Each wrong name with the right one. A name that a class declares beside or above the right one is a helper."""
    declared: set[str] = set()
    for base in reversed(cls.__mro__):
        own = vars(base)
        for name in own:
            right = _meant_by(name)
            if right and right != name and name not in declared and (right in _HOOKS or hasattr(cls, right)):
                nearer = cls.__mro__[: cls.__mro__.index(base) + 1]
                if not any(vars(each).get(right) for each in nearer):
                    yield name, right
        declared.update(own)
