"""What the index holds: the forms of one shape, which may differ in their optional query parameters."""

import re
from bisect import insort
from collections.abc import Callable, Sequence
from typing import Any, Generic

from mcp_cluster.catalog.routing.hand_match import HandMatch
from mcp_cluster.catalog.routing.route import Route, T
from mcp_cluster.protocol.template.form import Form
from mcp_cluster.protocol.template.reading import Parameters, Suffix

Reader = tuple[Route[T], Callable[[list[str], Suffix], dict[str, Any] | None]]

# Text that every spelling of a URI decodes to alike.
_WORD = re.compile(r"[\w.~-]+")


class Pattern(Generic[T]):
    __slots__ = ("_by_parameter", "_form_rank", "best", "form", "rank", "words")

    def __init__(self, route: Route[T], form: Form | HandMatch, position: int = 0) -> None:
        self.words = frozenset(_WORD.findall(form.literals))
        self._form_rank = form.rank
        self._by_parameter: dict[str, list[Reader[T]]] = {}
        self._lead(route, form, position)

    def add(self, route: Route[T], form: Form, position: int) -> None:
        reader = (route, form.read)
        if route.precedence < self.best[0][0].precedence:
            self._lead(route, form, position)
        for name in (*form.query.required, *form.query.optional):
            insort(self._by_parameter.setdefault(name, []), reader, key=lambda each: each[0].precedence)

    def readers(self, parameters: Parameters) -> Sequence[Reader[T]]:
        """Those that know the rarest of these parameters."""
        fewest = None
        for name in parameters:
            knowing = self._by_parameter.get(name)
            if knowing is None:
                return self.best
            if fewest is None or len(knowing) < len(fewest):
                fewest = knowing
        return fewest or self.best

    def _lead(self, route: Route[T], form: Form | HandMatch, position: int) -> None:
        self.form = form
        #: The one reader to try on a URI without parameters.
        self.best: tuple[Reader[T]] = ((route, form.read),)
        self.rank = (self._form_rank, route.precedence, position)
