"""The name that a class has when it declares none."""

import re

from mcp_cluster.declare.components import Described, Prompt, Resource, Server, Tool

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[\W_]+")


def words(text: str) -> list[str]:
    return [word.lower() for word in _WORD_START.split(text) if word]


def name_of(cls: type[Described]) -> str:
    if cls.name is not None:
        return cls.name
    suffix = next(base.__name__ for base in (Resource, Prompt, Tool, Server) if issubclass(cls, base))
    return "-".join(words(cls.__name__.removesuffix(suffix) or suffix))
