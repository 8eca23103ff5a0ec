"""A template's automatic inverse: one form for each choice of its optional parts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product

from mcp_cluster.protocol.template.form import AmbiguousError, Form, Layout, Token
from mcp_cluster.protocol.template.reading import STRAY_QUERY, Slot
from mcp_cluster.protocol.template.syntax import Expression, Part, Variable
from mcp_cluster.protocol.uri import decode_escapes, fold_case

MAX_FORMS = 1024

#: An expression among tokens is a `{?a}` or `{&a}` of the query.
_Choice = Sequence[Token | Expression]


def decode_literals(parts: Sequence[Part]) -> list[Part]:
    """The parts, with their literal text spelled as `decode_uri` would spell it."""
    texts = [
        decode_escapes(part) if isinstance(part, str) else "/" if part.operator in ("/", "?", "#") else "x"
        for part in parts
    ]
    folded = iter(fold_case("".join(texts)))
    texts = ["".join(next(folded) for _ in text) for text in texts]
    return [text if isinstance(part, str) else part for part, text in zip(parts, texts, strict=True)]


def invert(parts: Sequence[Part]) -> list[Form]:
    """The forms, most specific first. Raises AmbiguousError."""
    options = list(_options(decode_literals(parts)))
    if math.prod(map(len, options)) > MAX_FORMS:
        raise AmbiguousError(f"its optional parts outside the query combine in over {MAX_FORMS} ways")
    operators = {part.operator for part in parts if isinstance(part, Expression)}
    in_path = {choice[0] for option in options if len(option) > 1 for choice in option if choice}
    stops = "/" + "".join(lead for lead in ";&" if lead in in_path)
    forms = []
    for choices in product(*options):
        layout = _lay_out(list(chain(*choices)), stops)
        forms.append(Form(layout))
        last = layout.path[-1]
        if isinstance(last, Slot) and last.reserved and layout == Layout(layout.path) and "#" not in operators:
            forms.append(Form(layout._replace(runs_on=True)))
        if {"?", "&"} <= operators:
            # With no value for `{?a}`, the RFC expands `{?a}{&b}` to `&b=1`, straight after the path.
            with suppress(AmbiguousError):
                stray = Slot(STRAY_QUERY, separator="&")
                forms.append(Form(layout._replace(path=(*layout.path, "&", stray))))
    return sorted(forms, key=lambda form: form.rank)


def _options(parts: Sequence[Part]) -> Iterator[list[_Choice]]:
    """For each stretch of the template, the ways that it can be written, fullest first."""
    in_query = in_fragment = False
    for part in parts:
        if isinstance(part, str):
            in_query |= "?" in part
            in_fragment |= "#" in part
            yield [part]
        elif part.operator == "?" or (part.operator == "&" and in_query and not in_fragment):
            in_query = True
            yield [[part]]
        elif part.operator in (";", "&"):
            for variable in part.variables:
                yield _named(part.operator, variable)
        else:
            in_fragment |= part.operator == "#"
            yield _positional(part)


def _named(lead: str, variable: Variable) -> list[_Choice]:
    name = lead + decode_escapes(variable.name)
    slot = Slot(variable.name, 0, variable.prefix, f"{name}=" if variable.exploded else "")
    bare = [[*name, replace(slot, longest=0)]] if lead == ";" and not variable.exploded else []
    return [[*name, "=", slot], *bare, []]


def _positional(expression: Expression) -> list[_Choice]:
    """Values without names fill the variables from the left."""
    operator = expression.operator
    separator = operator if operator in ("/", ".") else ","
    tokens: list[Token] = []
    choices: list[_Choice] = [[]]
    for variable in expression.variables:
        tokens += separator if tokens else operator.strip("+")
        tokens.append(
            Slot(
                variable.name,
                shortest=0 if operator == "#" else 1,
                longest=variable.prefix,
                separator=separator if variable.exploded else "",
                reserved=expression.keeps_reserved,
            )
        )
        choices.insert(0, list(tokens))
    return choices if expression.optional else choices[:1]


def _lay_out(tokens: list[Token | Expression], stops: str) -> Layout:
    path: list[Token] = []
    query: list[Token] = []
    fragment: list[Token] = []
    optional: list[tuple[str, Slot]] = []
    section = path
    # What may follow the last `{?a}` or `{&a}`, so that the URI makes sense with and without its value.
    may_follow = None
    for token in tokens:
        if isinstance(token, Expression):
            if token.operator == "?" and section is not path:
                raise AmbiguousError("{?...} can only start the query; continue one with {&...}")
            may_follow = "#" if token.operator == "?" else may_follow or "#&"
            section = query
            optional += map(_parameter, token.variables)
            continue
        if may_follow and token not in tuple(may_follow):
            raise AmbiguousError("text follows an optional query parameter")
        may_follow = None
        if token == "#" and section is not fragment:
            section = fragment
        elif token == "?" and section is path:
            section = query
        elif isinstance(token, str) or token.reserved or section is fragment:
            section.append(token)
        elif section is path:
            path.append(replace(token, stops=stops))
        else:
            query.append(replace(token, shortest=0, plus_is_space=True))
    return Layout(tuple(path), tuple(query), tuple(optional), tuple(fragment) if section is fragment else None)


def _parameter(variable: Variable) -> tuple[str, Slot]:
    slot = Slot(variable.name, 0, variable.prefix, "&" if variable.exploded else "", plus_is_space=True)
    return decode_escapes(variable.name), slot
