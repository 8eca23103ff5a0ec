"""Variables out of a decoded URI. Nothing here backtracks, so the time is linear in the URI."""

from dataclasses import dataclass
from typing import Any

from mcp_cluster.protocol.uri import reveal

Parameters = dict[str, list[str]]

#: Keys that hold unfinished work among the variables. No variable can have such a name.
PREFIXES = ":"
STRAY_QUERY = "&"


class Suffix:
    """The query and the fragment of a decoded URI."""

    __slots__ = ("fragment", "parameters", "query", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        query, mark, fragment = text.partition("#")
        self.query = query[1:]
        self.fragment = fragment if mark else None
        self.parameters: Parameters = {}
        for pair in self.query.split("&"):
            if pair:
                name, _, value = pair.partition("=")
                self.parameters.setdefault(name, []).append(value)


NO_SUFFIX = Suffix("")


def split_uri(decoded: str) -> tuple[list[str], Suffix]:
    """Cut at every slash before the query. The scheme and the host are segments like any other."""
    path = decoded.partition("#")[0].partition("?")[0]
    return path.split("/"), Suffix(decoded[len(path) :]) if len(path) < len(decoded) else NO_SUFFIX


@dataclass(frozen=True, slots=True)
class Slot:
    """The place of one variable."""

    name: str
    shortest: int = 1
    longest: int | None = None
    #: What stands between the items of a list. Empty for a string.
    separator: str = ""
    #: Written by `{+x}` or `{#x}`, which leave delimiters as they are.
    reserved: bool = False
    #: Delimiters that a value holds only as escapes.
    stops: str = ""
    plus_is_space: bool = False

    @property
    def wide(self) -> bool:
        return self.reserved or bool(self.separator)

    @property
    def spans_segments(self) -> bool:
        return self.reserved or self.separator == "/"

    def read(self, text: str, variables: dict[str, Any]) -> bool:
        if self.name == STRAY_QUERY:
            variables[STRAY_QUERY] = text
            return True
        return self.read_items(text.split(self.separator) if self.separator else [text], variables)

    def read_items(self, items: list[str], variables: dict[str, Any]) -> bool:
        values = []
        for item in items:
            if len(item) < self.shortest:
                return False
            for stop in self.stops:
                if stop in item:
                    return False
            values.append(reveal(item.replace("+", " ") if self.plus_is_space else item))
        if self.separator:
            return bool(variables.setdefault(self.name, values) == values)
        value = values[0]
        if len(values) > 1:
            return False
        if self.longest is None:
            return bool(variables.setdefault(self.name, value) == value)
        # Only the start of the value is here. `Form` sets it against the variable's other places.
        variables.setdefault(PREFIXES, []).append((self, value))
        return len(value) <= self.longest


def settle_prefixes(variables: dict[str, Any]) -> bool:
    for slot, start in sorted(variables.pop(PREFIXES), key=lambda found: -len(found[1])):
        # A bare `;name` has a slot of no length, and says that the whole value is empty.
        if variables.setdefault(slot.name, start)[: slot.longest or None] != start:
            return False
    return True


class Piece:
    """Slots with literal text before, between and after them.

    Where the text could be cut in several ways, the wide slot, or else the first, takes all that it can.
    """

    __slots__ = ("after", "before", "end", "greedy", "start")

    def __init__(self, literals: list[str], slots: list[Slot]) -> None:
        at = next((index for index, slot in enumerate(slots) if slot.wide), 0)
        self.start, self.end = literals[0], literals[-1]
        self.greedy = slots[at] if slots else None
        self.before = list(zip(slots[:at], literals[1:], strict=False))
        self.after = list(zip(slots[at + 1 :], literals[at + 1 :], strict=False))[::-1]

    def read(self, text: str, variables: dict[str, Any]) -> bool:
        if self.greedy is None:
            return text == self.start
        left, right = len(self.start), len(text) - len(self.end)
        if left > right or not text.startswith(self.start) or not text.endswith(self.end):
            return False
        for slot, literal in self.before:
            at = text.find(literal, left + slot.shortest, right)
            if at < 0 or not slot.read(text[left:at], variables):
                return False
            left = at + len(literal)
        for slot, literal in self.after:
            at = text.rfind(literal, left, max(right - slot.shortest, 0))
            if at < 0 or not slot.read(text[at + len(literal) : right], variables):
                return False
            right = at
        return self.greedy.read(text[left:right], variables)


@dataclass(frozen=True, slots=True)
class Query:
    """Parameters by name, in any order. One that the template does not name is a mismatch."""

    required: dict[str, Piece]
    optional: dict[str, Slot]

    def read(self, parameters: Parameters, variables: dict[str, Any]) -> bool:
        missing = len(self.required)
        for name, values in parameters.items():
            if slot := self.optional.get(name):
                if not slot.read_items(values, variables):
                    return False
            elif len(values) == 1 and name in self.required and self.required[name].read(values[0], variables):
                missing -= 1
            else:
                return False
        return not missing
