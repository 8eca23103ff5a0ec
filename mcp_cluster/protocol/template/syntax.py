"""The grammar of RFC 6570, which uritemplate does not check."""

import re
from typing import NamedTuple

from mcp_cluster.protocol.uri import decode_escapes, excerpt, find_fault, utf8_fault

_BRACES = re.compile(r"\{([^{}]*+)\}")
_NAME_PART = r"(?:[A-Za-z0-9_]|%[0-9A-Fa-f]{2})++"
_VARIABLE = re.compile(rf"({_NAME_PART}(?:\.{_NAME_PART})*+)(?::([1-9][0-9]{{0,3}})|(\*))?")


class TemplateError(ValueError):
    pass


class Variable(NamedTuple):
    name: str
    prefix: int | None
    exploded: bool


class Expression(NamedTuple):
    operator: str
    variables: tuple[Variable, ...]

    @property
    def keeps_reserved(self) -> bool:
        return self.operator in ("+", "#")

    @property
    def optional(self) -> bool:
        """An operator that writes a leading delimiter shows whether its variables are there."""
        return self.operator not in ("", "+")


Part = str | Expression


def parse(text: str) -> tuple[Part, ...]:
    try:
        decode_escapes(text)
        return tuple(
            _expression(piece) if index % 2 else _literal(piece)
            for index, piece in enumerate(_BRACES.split(text))
            if index % 2 or piece
        )
    except (TemplateError, UnicodeDecodeError) as error:
        fault = utf8_fault(error) if isinstance(error, UnicodeDecodeError) else error
        raise TemplateError(f"Invalid URI template {excerpt(text)}: {fault}") from None


def _literal(text: str) -> str:
    if "{" in text or "}" in text:
        raise TemplateError("its braces do not pair up")
    if fault := find_fault(text):
        raise TemplateError(fault)
    return text


def _expression(body: str) -> Expression:
    operator = body[0] if body.startswith(tuple("+#./;?&")) else ""
    return Expression(operator, tuple(map(_variable, body[len(operator) :].split(","))))


def _variable(text: str) -> Variable:
    found = _VARIABLE.fullmatch(text)
    if found is None:
        raise TemplateError(
            f"{excerpt(text)} is not a variable; write a name of letters, digits and underscores, "
            "followed at most by * or by a length from :1 to :9999"
        )
    name, prefix, star = found.groups()
    return Variable(name, int(prefix) if prefix else None, bool(star))
