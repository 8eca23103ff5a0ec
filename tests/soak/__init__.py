"""Checks of the promise that take minutes: `python -m tests.soak --help`."""
