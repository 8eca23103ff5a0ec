"""Narrows all templates to the few that may match a URI, in time that does not grow with their number.

A tree follows the leading segments. Where many templates end at one node, as when they differ inside a
segment, after a `{+path}` or in the query, a sieve sorts them by words that their URIs must contain.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby
from os.path import commonprefix
from typing import Generic, Protocol, TypeVar

#: Up to this many candidates are quicker to try than to sieve.
_FEW = 3


class Indexed(Protocol):
    words: frozenset[str]


E = TypeVar("E", bound=Indexed)


class Node(Generic[E]):
    __slots__ = ("ending", "literals", "spanning", "variable")

    def __init__(self) -> None:
        self.literals: dict[str, Node[E]] = {}
        self.variable: Node[E] | None = None
        self.ending: _Bucket[E] | None = None
        self.spanning: _Bucket[E] | None = None

    def add(self, entry: E, head: Sequence[str | None], spans: bool) -> None:
        node = self
        for segment in head:
            if segment is None:
                node.variable = node.variable or Node()
                node = node.variable
            else:
                node = node.literals.setdefault(segment, Node())
        if spans:
            bucket = node.spanning = node.spanning or _Bucket()
        else:
            bucket = node.ending = node.ending or _Bucket()
        bucket.add(entry)

    def find(self, segments: list[str], text: str) -> tuple[E, ...]:
        node = self
        found: tuple[E, ...] = ()
        depth = 0
        for segment in segments:
            depth += 1  # noqa: SIM113 (enumerate is slower)
            if node.spanning is not None:
                found += node.spanning.few or node.spanning.sift(text)
            child = node.literals.get(segment)
            if child is None:
                child = node.variable
                if child is None:
                    return found
            elif node.variable is not None:
                found += node.variable.find(segments[depth:], text)
            node = child
        if node.ending is None:
            return found
        return found + (node.ending.few or node.ending.sift(text))

    def rivals_after(self, segments: Sequence[str]) -> int:
        """How many entries `find` could give for these segments and any one more."""
        if segments:
            children = [self.literals.get(segments[0]), self.variable]
            below = sum(child.rivals_after(segments[1:]) for child in children if child)
        else:
            children = [*self.literals.values(), self.variable]
            below = sum(len(child.ending.entries) for child in children if child and child.ending)
        return below + (len(self.spanning.entries) if self.spanning else 0)


class _Bucket(Generic[E]):
    __slots__ = ("_sieve", "entries", "few")

    def __init__(self) -> None:
        self.entries: list[E] = []
        self._sieve: _Sieve[E] | None = None
        self.few: tuple[E, ...] = ()

    def add(self, entry: E) -> None:
        self.entries.append(entry)
        self._sieve = None
        self.few = tuple(self.entries) if len(self.entries) <= _FEW else ()

    def sift(self, text: str) -> tuple[E, ...]:
        if self._sieve is None:
            self._sieve = _Sieve(self.entries)
        return self._sieve.sift(text)


class _Sieve(Generic[E]):
    """Finds all the telling words in one pass over a URI, then the entries filed under them."""

    __slots__ = ("_search", "_starts", "_top")

    def __init__(self, entries: list[E]) -> None:
        words: set[str] = set()
        self._top = _Shelf(entries, words)
        # The search gives the longest word at each place, which stands for the words that it starts with.
        self._starts = {word: words.intersection(accumulate(word)) for word in words}
        self._search = re.compile(_any_of(sorted(words)) if words else "(?!)").search

    def sift(self, text: str) -> tuple[E, ...]:
        present: set[str] = set()
        word = self._search(text)
        while word:
            present |= self._starts[word[0]]
            word = self._search(text, word.start() + 1)
        found: list[E] = []
        shelves = [self._top]
        for shelf in shelves:
            found += shelf.entries
            if shelf.by_word:
                shelves += map(shelf.by_word.__getitem__, shelf.by_word.keys() & present)
        return tuple(found)


class _Shelf(Generic[E]):
    """Files each entry under its rarest word, and those that share that word under their next."""

    __slots__ = ("by_word", "entries")

    def __init__(self, entries: list[E], words_used: set[str]) -> None:
        counts = Counter(word for entry in entries for word in entry.words)
        filed: dict[str, list[E]] = defaultdict(list)
        for entry in entries:
            telling = [word for word in entry.words if counts[word] < len(entries) > _FEW]
            filed[min(telling, key=lambda word: (counts[word], -len(word), word), default="")].append(entry)
        self.entries = filed.pop("", [])
        self.by_word: dict[str, _Shelf[E]] = {word: _Shelf(rest, words_used) for word, rest in filed.items()}
        words_used.update(filed)


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of these sorted words. It branches by character, not word by word."""
    shared = commonprefix(words)  # noqa: RUF071 (these are not paths)
    rests = [word[len(shared) :] for word in words if word != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(_any_of(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if len(rests) < len(words) else ''}"
