"""Input that several commands take."""

import io
import sys
from collections.abc import Iterable

import click

_HEADER_FORM = "must look like 'Name: value', in printable ASCII"


def uris_from(arguments: Iterable[str]) -> list[str]:
    """`-` stands for the lines of standard input."""
    lines: list[str] = []
    try:
        for argument in arguments:
            lines += io.StringIO(sys.stdin.buffer.read().decode("utf-8-sig"), None) if argument == "-" else [argument]
    except UnicodeDecodeError:
        raise click.ClickException("The list of URIs is not UTF-8. Save it as UTF-8.") from None
    return [uri for line in lines if (uri := line.strip())]


def _headers(context: click.Context, parameter: click.Parameter, lines: Iterable[str]) -> dict[str, str]:
    headers = {}
    for line in map(str.strip, lines):
        name, colon, value = line.partition(":")
        if not (colon and line.isascii() and line.isprintable() and len(name.split()) == 1):
            raise click.BadParameter(_HEADER_FORM)
        headers[name.strip()] = value.strip()
    return headers


header_option = click.option(
    "-H", "--header", "headers", multiple=True, callback=_headers, help="Send a header, as 'Authorization: Bearer ...'."
)
