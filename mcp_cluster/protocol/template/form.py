"""One way that a template can look, once it is settled which of its optional parts are there."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mcp_cluster.protocol.template.reading import (
    NO_SUFFIX,
    PREFIXES,
    STRAY_QUERY,
    Piece,
    Query,
    Slot,
    Suffix,
    settle_prefixes,
)
from mcp_cluster.protocol.template.syntax import TemplateError
from mcp_cluster.protocol.uri import reveal

#: A slot, or one character of decoded literal text.
Token = Slot | str


class AmbiguousError(TemplateError):
    """The template has no automatic inverse."""


class Layout(NamedTuple):
    path: tuple[Token, ...]
    query: tuple[Token, ...] = ()
    #: The variables of `{?a}` and `{&a}`, by their name in the URI.
    optional: tuple[tuple[str, Slot], ...] = ()
    fragment: tuple[Token, ...] | None = None
    #: The path ends in `{+x}`, whose value runs on through a query or a fragment.
    runs_on: bool = False


class Form:
    def __init__(self, layout: Layout) -> None:
        self.runs_on = layout.runs_on
        segments = _split(layout.path, "/")
        spanning = [at for at, segment in enumerate(segments) if any(map(_spans, segment))]
        if len(spanning) > 1:
            raise AmbiguousError("two of its variables can hold slashes")
        self.spans = bool(spanning)
        cut = spanning[0] if spanning else len(segments)
        #: The segments before any that spans: their text, or None for one with a variable.
        self.head = [None if _slots(segment) else _text(segment) for segment in segments[:cut]]
        self._span = _piece(segments[cut]) if spanning else None
        self._whole_span = _alone(segments[cut], reserved=True) if spanning else None
        self._tail_length = len(segments[cut + 1 :])

        # Segments after the span are counted from the end.
        placed = [(at, segments[at]) for at in range(-self._tail_length, cut) if at < 0 or self.head[at] is None]
        self._whole = [(at, name) for at, segment in placed if (name := _alone(segment))]
        self._pieces = [(at, _piece(segment)) for at, segment in placed if not _alone(segment)]
        if len({name for _, name in self._whole}) < len(self._whole):
            self._whole, self._pieces = [], [(at, _piece(segment)) for at, segment in placed]

        pairs = _pairs(layout)
        self._ordered_query = _piece(layout.query) if pairs is None else None
        self.query = Query({name: _piece(value) for name, value in pairs or ()}, dict(layout.optional))
        self._fragment = None if layout.fragment is None else _piece(layout.fragment)

        #: All that a matching URI must have.
        self.tokens = list(layout.path)
        for name, value in pairs or ():
            self.tokens += ["?", *name, "=", *value]
        if pairs is None:
            self.tokens += ["?", *layout.query]
        if layout.fragment is not None:
            self.tokens += ["#", *layout.fragment]
        slots = _slots(self.tokens)
        self.stray = any(slot.name == STRAY_QUERY for slot in slots)
        self._path_only = len(self.tokens) == len(layout.path) and not (
            self.runs_on or self.stray or any(slot.longest is not None for slot in slots)
        )
        self._just_segments = self._path_only and not self._pieces and not self.spans

    @property
    def shape(self) -> Hashable:
        """Equal for forms that match the same URIs, optional parameters aside."""
        names = [slot.name for slot in _slots(self.tokens)]
        tokens = tuple(
            token if isinstance(token, str) else replace(token, name=str(names.index(token.name)))
            for token in self.tokens
        )
        return tokens, self.runs_on, self.stray and frozenset(self.query.optional.items())

    @property
    def last_variable(self) -> str | None:
        """Its name, if the form is literal segments and then one that a variable fills."""
        if self._just_segments and [at for at, _ in self._whole] == [len(self.head) - 1]:
            return self._whole[0][1]
        return None

    @property
    def literals(self) -> str:
        return "".join(token if isinstance(token, str) else " " for token in self.tokens)

    @property
    def rank(self) -> tuple[Any, ...]:
        return rank(self.tokens, self.spans + self.runs_on)

    def fits_head(self, segments: list[str]) -> bool:
        if len(segments) <= len(self.head) if self.spans else len(segments) != len(self.head):
            return False
        return all(text in (None, segment) for text, segment in zip(self.head, segments, strict=False))

    def read(self, segments: list[str], suffix: Suffix) -> dict[str, Any] | None:
        """The variables of a URI that fits the head, or None."""
        if self._tail_length and len(segments) <= len(self.head) + self._tail_length:
            return None
        variables: dict[str, Any] = {}
        for at, name in self._whole:
            value = segments[at]
            if not value:
                return None
            variables[name] = value if value.isascii() else reveal(value)
        if self._just_segments and suffix is NO_SUFFIX:
            return variables

        for at, piece in self._pieces:
            if not piece.read(segments[at], variables):
                return None
        if self._span is not None:
            text = "/".join(segments[len(self.head) : len(segments) - self._tail_length])
            if self.runs_on:
                text, suffix = text + suffix.text, NO_SUFFIX
            if self._whole_span and text and self._whole_span not in variables:
                variables[self._whole_span] = text if text.isascii() else reveal(text)
            elif not self._span.read(text, variables):
                return None
        if self._path_only and suffix is NO_SUFFIX:
            return variables
        if not self._read_suffix(suffix, variables):
            return None
        return variables if PREFIXES not in variables or settle_prefixes(variables) else None

    def _read_suffix(self, suffix: Suffix, variables: dict[str, Any]) -> bool:
        parameters = suffix.parameters
        if self.stray:
            parameters = Suffix("?" + variables.pop(STRAY_QUERY)).parameters
            if suffix.parameters or not parameters:
                return False
        if self._ordered_query is not None:
            if not self._ordered_query.read(suffix.query, variables):
                return False
        elif not self.query.read(parameters, variables):
            return False
        if self._fragment is None or suffix.fragment is None:
            return self._fragment is None and suffix.fragment is None
        return self._fragment.read(suffix.fragment, variables)


def rank(tokens: Sequence[Token], breadth: int) -> tuple[Any, ...]:
    """Sorts the most specific first.

    That is: more literal text; then variables that stay in a segment; then literal text further left; then
    narrower variables. So a form comes before one that matches all of its URIs and more.
    """
    slots = _slots(tokens)
    return (
        len(slots) - len(tokens),
        breadth,
        [isinstance(token, Slot) for token in tokens],
        [(slot.longest is None, slot.longest or 0, slot.reserved) for slot in slots],
    )


def _pairs(layout: Layout) -> list[tuple[str, list[Token]]] | None:
    """The literal query as names and values, or None if it can only be read in order."""
    pairs: dict[str, list[Token]] = {}
    names = [name for name, _ in layout.optional]
    for pair in filter(None, _split(layout.query, "&")):
        cut = pair.index("=") if "=" in pair else len(pair)
        names.append(_text(pair[:cut]))
        if _slots(pair[:cut]) or any(len(slot.separator) > 1 for slot in _slots(pair)):
            break
        pairs[names[-1]] = pair[cut + 1 :]
    else:
        if len(set(names)) == len(names):
            return sorted(pairs.items(), key=lambda item: item[0])
    if layout.optional:
        raise AmbiguousError("its query parameters cannot be told apart by name")
    return None


def _piece(tokens: Iterable[Token]) -> Piece:
    literals = [""]
    slots: list[Slot] = []
    for token in tokens:
        if isinstance(token, str):
            literals[-1] += token
            continue
        if slots and not literals[-1]:
            raise AmbiguousError(f"nothing separates {slots[-1].name!r} from {token.name!r}")
        if token.wide and (rival := next((slot for slot in slots if slot.wide), None)):
            raise AmbiguousError(f"both {rival.name!r} and {token.name!r} can hold the text between them")
        slots.append(token)
        literals.append("")
    return Piece(literals, slots)


def _split(tokens: Iterable[Token], delimiter: str) -> list[list[Token]]:
    groups: list[list[Token]] = [[]]
    for token in tokens:
        if token == delimiter:
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def _slots(tokens: Iterable[Token]) -> list[Slot]:
    return [token for token in tokens if isinstance(token, Slot)]


def _text(tokens: Iterable[Token]) -> str:
    return "".join(token for token in tokens if isinstance(token, str))


def _spans(token: Token) -> bool:
    return isinstance(token, Slot) and token.spans_segments


def _alone(segment: list[Token], *, reserved: bool = False) -> str | None:
    """The name of a plain `{x}`, or `{+x}`, that fills the segment. Those are read without a Piece."""
    match segment:
        case [Slot(name) as slot] if slot == Slot(name, reserved=reserved, stops="" if reserved else "/"):
            return name
    return None
