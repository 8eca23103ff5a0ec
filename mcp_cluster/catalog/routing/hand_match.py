"""A user's `match(uri)`, held to its template by re-expansion."""

from collections.abc import Mapping
from typing import Any

from mcp_cluster.catalog.routing.errors import MatchError
from mcp_cluster.protocol.template import Matcher, Template, TemplateError
from mcp_cluster.protocol.template.expansion import defined_values
from mcp_cluster.protocol.template.form import Token, rank
from mcp_cluster.protocol.template.inverse import decode_literals
from mcp_cluster.protocol.template.reading import Slot, Suffix, split_uri
from mcp_cluster.protocol.template.syntax import Part
from mcp_cluster.protocol.uri import UriError, decode_uri, encode_uri, reveal


class HandMatch:
    """Takes the place of a template's forms in the index."""

    spans = True

    def __init__(self, template: Template, match: Matcher) -> None:
        self._template = template
        self._match = match
        parts = decode_literals(template.parts)
        self._prefix = str(parts[0])
        self.head: list[str | None] = list(split_uri(self._prefix)[0][:-1])
        self.literals = " ".join(part for part in parts if isinstance(part, str))
        self.rank = _rank(parts)

    def read(self, segments: list[str], suffix: Suffix) -> dict[str, Any] | None:
        decoded = "/".join(segments) + suffix.text
        if not decoded.startswith(self._prefix):
            return None
        template = self._template
        try:
            found = self._call(encode_uri(decoded))
            if found is None:
                return None
            values = defined_values(found, template.variables)
            # A matcher may hand over a `{+x}` value decoded, or with its escapes.
            expands_back = any(
                _same_but_for_spelling(expand(values), segments, suffix)
                for expand in (template.expand, template.expand_as_data)
            )
        except (UriError, TemplateError) as error:
            raise MatchError(f"match() for {template.text!r} failed: {error}") from error
        if not expands_back or not template.required <= values.keys():
            return None
        return {name: found[name] for name in values}

    def _call(self, uri: str) -> Mapping[str, object] | None:
        found = self._match(uri)
        if found is None:
            return None
        if not isinstance(found, Mapping):
            raise TemplateError(f"it returned a {type(found).__name__}; return a mapping or None")
        for name in found:
            if name not in self._template.variables:
                raise TemplateError(f"it returned {name!r}, which the template does not declare")
        return found


def _rank(parts: list[Part]) -> tuple[Any, ...]:
    """Where the template's fullest path would rank, if it had an automatic inverse."""
    tokens: list[Token] = []
    spans = False
    for part in parts:
        if isinstance(part, str):
            tokens += part
        elif part.operator not in ("?", "&", "#"):
            for variable in part.variables:
                tokens += [*part.operator.strip("+"), Slot(variable.name)]
                spans |= part.operator == "+" or (part.operator == "/" and variable.exploded)
    return rank(tokens, spans)


def _same_but_for_spelling(expansion: str, segments: list[str], suffix: Suffix) -> bool:
    try:
        expanded = split_uri(decode_uri(expansion))
    except UriError:
        return False
    # It is the matcher's choice whether a plus sign in the query is a space.
    return any(_content(*expanded, plus) == _content(segments, suffix, plus) for plus in "+ ")


def _content(segments: list[str], suffix: Suffix, plus: str) -> object:
    parameters: dict[str, list[str]] = {}
    for name, values in suffix.parameters.items():
        same_name = parameters.setdefault(reveal(name.replace("+", plus)), [])
        same_name += (reveal(value.replace("+", plus)) for value in values)
    return list(map(reveal, segments)), parameters, suffix.fragment and reveal(suffix.fragment)
