"""A client's value is text. Only a function named in `Annotated` turns it into anything else."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any
from uuid import UUID

from mcp_cluster.protocol.errors import McpError, NotFound, quoted

Converter = Callable[[Any], Any]

_TEXT_TYPES = (inspect.Parameter.empty, str, Any, object)
_COLLECTIONS = (list, dict, Sequence, Mapping)
_PARSE_THEMSELVES = (int, float, Decimal, UUID, Enum)


class BadValue(McpError):
    """A client's value that an `Annotated` conversion refused."""


REFUSALS = (BadValue, NotFound)
"""What a conversion raises for a value that names nothing."""


def convert(converter: Converter, name: str, value: object) -> Any:
    try:
        return converter(value)
    except (ValueError, TypeError, ArithmeticError, LookupError):
        raise BadValue(f"{quoted(value)} is not a valid {name}.") from None


def split_optional(annotation: Any) -> tuple[Any, bool]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [each for each in typing.get_args(annotation) if each is not type(None)]
        if len(others) == 1:
            return others[0], True
    return annotation, False


def converter_for(name: str, kind: Any, is_list: bool) -> Converter | None:
    """A ValueError completes a sentence about the parameter."""
    if typing.get_origin(kind) is Annotated:
        inner, *extras = typing.get_args(kind)
        if conversions := [extra for extra in extras if not isinstance(extra, str)]:
            return _sole_converter(conversions)
        kind, _ = split_optional(inner)
    if is_list and kind is not str:
        holds_text = all(each in _TEXT_TYPES for each in typing.get_args(kind))
        if kind in _TEXT_TYPES or ((typing.get_origin(kind) or kind) in _COLLECTIONS and holds_text):
            return None
    elif not is_list and getattr(kind, "__supertype__", kind) in _TEXT_TYPES:
        return None
    wanted = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
    parses_itself = not is_list and kind is not bool and isinstance(kind, type) and issubclass(kind, _PARSE_THEMSELVES)
    raise ValueError(
        f"arrives as {'list[str]' if is_list else 'str'}, and an annotation alone converts nothing. Declare that "
        f"type, or name a conversion: `{name}: Annotated[{wanted}, {wanted if parses_itself else 'your_function'}]`."
    )


def _sole_converter(conversions: list[Any]) -> Converter:
    converter: Converter = conversions[0]
    if len(conversions) > 1 or not callable(converter) or inspect.iscoroutinefunction(converter):
        raise ValueError("must have one plain function in its Annotated, and no constraints: `Annotated[int, int]`.")
    if converter is bool:
        raise ValueError("would be True for 'false' too. Convert it with a function that reads the text.")
    return converter
