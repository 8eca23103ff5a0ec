"""The compiled form of a server."""

from collections.abc import Hashable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mcp_cluster.catalog.conversion import Converter, convert
from mcp_cluster.catalog.injection import Plan, Provider
from mcp_cluster.catalog.routing import Router
from mcp_cluster.catalog.schemas import InputShape, OutputShape
from mcp_cluster.declare.components import Server
from mcp_cluster.declare.metadata import CacheHint
from mcp_cluster.protocol.jsonrpc import Json
from mcp_cluster.protocol.template import Template


@dataclass(slots=True, eq=False, kw_only=True)
class Entry:
    cls: type
    name: str
    listing: Json
    """The item as its list shows it."""
    cache: CacheHint
    constructor: Plan | None
    handle: Plan
    hooks: tuple[Plan, ...]
    """`shouldRegister`, then `authorize`: those that the class has."""
    hooks_block: bool
    """The whole access decision can run in a thread, without an event loop."""
    complete: Plan | None
    argument_names: frozenset[str]


@dataclass(slots=True, eq=False, kw_only=True)
class ResourceEntry(Entry):
    template: Template | None
    mime_type: str | None
    members: Plan | None
    converters: Mapping[str, Converter]


@dataclass(slots=True, eq=False, kw_only=True)
class PromptEntry(Entry):
    required: frozenset[str]


@dataclass(slots=True, eq=False, kw_only=True)
class ToolEntry(Entry):
    input: InputShape
    output: OutputShape


@dataclass(frozen=True, slots=True, eq=False)
class Catalog:
    """Each mapping is sorted by its key, which is the order of its list."""

    server: type[Server]
    name: str
    info: Json
    cache: CacheHint
    resources: Mapping[str, ResourceEntry]
    templates: Mapping[str, ResourceEntry]
    prompts: Mapping[str, PromptEntry]
    tools: Mapping[str, ToolEntry]
    router: Router[ResourceEntry] = field(repr=False)
    providers: tuple[Provider, ...] = field(repr=False)

    def identify(self, uri: str) -> tuple[ResourceEntry, dict[str, Any], Hashable] | None:
        """Resolve a URI to its entry, its variables and its topic. A bad URI or value raises."""
        found = self.router.resolve(uri)
        if found is None or not found[0].converters:
            return found
        entry, variables, _ = found
        # To a handler that converts to int, 007 is 7. So a publish of either must reach listeners of both.
        topic = frozenset((name, _comparable(entry, name, value)) for name, value in variables.items())
        return entry, variables, (entry, topic)


def _comparable(entry: ResourceEntry, name: str, value: object) -> Hashable:
    if converter := entry.converters.get(name):
        converted = convert(converter, name, value)
        # NaN, or an object that compares by identity, would never equal the next conversion's.
        with suppress(ValueError, TypeError, ArithmeticError):
            if converted == convert(converter, name, value):
                value = converted
    return _frozen(value)


def _frozen(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, Set):
        return frozenset(value)
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value
