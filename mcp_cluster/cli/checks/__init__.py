"""What `doctor` checks."""

from typing import NamedTuple


class Finding(NamedTuple):
    problem: str
    remedy: str = ""
    """Empty when the problem's own words give it."""
