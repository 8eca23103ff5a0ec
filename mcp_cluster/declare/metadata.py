"""Values that describe the catalog. `compile_server` checks them, so that it can report every fault at once."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any, Literal

Role = Literal["user", "assistant"]


@dataclass(frozen=True, slots=True)
class CacheHint:
    ttl_ms: int = 0
    scope: Literal["private", "public"] = "private"


@dataclass(frozen=True, slots=True)
class Icon:
    src: str
    mime_type: str | None = None
    sizes: Sequence[str] | None = None
    theme: Literal["light", "dark"] | None = None


@dataclass(frozen=True, slots=True)
class ContentAnnotations:
    audience: Sequence[Role] | None = None
    priority: float | None = None
    last_modified: str | datetime | None = None


@dataclass(frozen=True, slots=True)
class ToolAnnotations:
    title: str | None = None
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


@dataclass(frozen=True, slots=True)
class PromptArgument:
    name: str
    description: str | None = None
    required: bool = False
    title: str | None = None


@dataclass(frozen=True, slots=True)
class ResourceMember:
    """One row that a template lists. The next page starts after the last row's `key`."""

    key: str | int
    variables: Mapping[str, object]
    _: KW_ONLY
    name: str | None = None
    title: str | None = None
    description: str | None = None
    mime_type: str | None = None
    size: int | None = None
    annotations: ContentAnnotations | None = None
    meta: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    values: Sequence[str] = ()
    total: int | None = None
    hasMore: bool | None = None
