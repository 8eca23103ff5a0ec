"""What a URI is, and which spellings of one are the same.

The same: the case of a scheme, of an escape and of an http(s) host; an unreserved or non-ASCII character
and its escape. Not the same: the case of any other host (`orders://A17` holds a variable there), a
delimiter and its escape, dot segments, default ports, Unicode normal forms.
"""

import re
import string
from urllib.parse import quote

RESERVED = ":/?#[]@!$&'()*+,;="
_ASCII = r"A-Za-z0-9._~\-" + re.escape(RESERVED)
#: A character that may stand unescaped. Past ASCII that is all but the controls and the surrogates.
CHARACTER = rf"[{_ASCII}\xa0-\ud7ff\ue000-\U0010ffff]"

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.\-]*+:")
_UNESCAPED = re.compile(rf"{_SCHEME.pattern}{CHARACTER}*+")
_TEXT = re.compile(rf"(?:{CHARACTER}++|%[0-9A-Fa-f]{{2}})*+")
_ESCAPES = re.compile(r"%[0-9A-Fa-f]{2}(?:%[0-9A-Fa-f]{2})*+")
_NEEDS_ESCAPE = re.compile(rf"[^{_ASCII}]+")
_WEB_HOST = re.compile(r"https?://(?:[^/?#]*@)?([^/?#]*)")
_EXPRESSION = re.compile(r"\{[^{}]*+\}")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

# No URI holds a lone surrogate, so those can stand in for escaped delimiters.
_HIDE = {ord(delimiter): 0xDC00 + ord(delimiter) for delimiter in RESERVED}
_REVEAL = {hidden: delimiter for delimiter, hidden in _HIDE.items()}
ESCAPED_SLASH = "/".translate(_HIDE)

#: Matches a valid URI that is its own normal and decoded spelling, and has no query or fragment.
is_plain = re.compile(r"(?!https?://[^/A-Z]*+[A-Z])[a-z][a-z0-9+.\-]*+:[A-Za-z0-9._~\-:/\[\]@!$&'()*+,;=]*+").fullmatch


class UriError(ValueError):
    pass


def check_uri(uri: str) -> None:
    """Raise UriError unless this is an absolute URI. Non-ASCII text may be raw, as in an IRI."""
    if _UNESCAPED.fullmatch(uri) is None:
        decode_uri(uri)


def normalize_uri(uri: str) -> str:
    """The normal spelling of RFC 3986, in ASCII. Raises UriError."""
    return uri if is_plain(uri) else encode_uri(decode_uri(uri))


def decode_uri(uri: str) -> str:
    """The spelling that is matched against: normal, with one character for each character of data.

    An escaped delimiter becomes a stand-in that no split can mistake for the real one; `reveal` turns it
    back. Raises UriError.
    """
    if fault := find_fault(uri):
        raise _invalid(uri, fault)
    if not _SCHEME.match(uri):
        raise _invalid(uri, "it has no scheme, such as 'docs:'")
    try:
        return fold_case(decode_escapes(uri))
    except UnicodeDecodeError as error:
        raise _invalid(uri, utf8_fault(error)) from None


def encode_uri(decoded: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda run: quote(reveal(run[0]), safe=""), decoded)


def decode_escapes(text: str) -> str:
    return _ESCAPES.sub(_decode_run, text) if "%" in text else text


def reveal(text: str) -> str:
    return text if text.isascii() else text.translate(_REVEAL)


def fold_case(uri: str) -> str:
    scheme, colon, rest = uri.partition(":")
    uri = scheme.lower() + colon + rest
    if web := _WEB_HOST.match(uri):
        return uri[: web.start(1)] + web[1].translate(_LOWER) + uri[web.end() :]
    return uri


def find_fault(text: str) -> str | None:
    """Say what keeps this text from being part of a URI."""
    valid = _TEXT.match(text)
    assert valid is not None
    at = valid.end()
    if at == len(text):
        return None
    character = text[at]
    if character == "%":
        return f"{text[at : at + 3]!r} is a bad escape; write a percent sign as %25"
    if character == " ":
        return "it contains a space; write it as %20"
    if expression := _EXPRESSION.match(text, at):
        return f"it contains the template expression {excerpt(expression[0])}; put a value in its place"
    if "\ud800" <= character <= "\udfff":
        return f"it contains the lone surrogate {character!r}"
    if not character.isprintable():
        return f"it contains the control character {character!r}"
    return f"it contains {character!r}; write it as {quote(character)}"


def utf8_fault(error: UnicodeDecodeError) -> str:
    escape = "".join(f"%{byte:02X}" for byte in error.object[error.start : error.end])
    return f"the escape {escape!r} is not UTF-8"


def excerpt(text: str, limit: int = 80) -> str:
    """Someone else's text, made fit for a message."""
    return repr(text) if len(text) <= limit else f"{text[:limit]!r}..."


def _decode_run(run: re.Match[str]) -> str:
    return bytes.fromhex(run[0].replace("%", "")).decode().translate(_HIDE)


def _invalid(uri: str, fault: str) -> UriError:
    return UriError(f"Invalid URI {excerpt(uri)}: {fault}")
