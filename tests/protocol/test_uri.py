import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_cluster.protocol.uri import UriError, check_uri, decode_uri, encode_uri, is_plain, normalize_uri


@pytest.mark.parametrize("check", [check_uri, normalize_uri])
@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("", "no scheme"),
        ("pages/a", "no scheme"),
        ("//host/a", "no scheme"),
        ("1x://a", "no scheme"),
        ("\ufeffwiki://a", "no scheme"),
        ("wiki://pages/%ZZ", "'%ZZ' is a bad escape"),
        ("wiki://pages/100%", "'%' is a bad escape"),
        ("wiki://pages/%FF", "'%FF' is not UTF-8"),
        ("wiki://pages/%C3a", "'%C3' is not UTF-8"),
        ("wiki://pages/%C0%AE", "'%C0' is not UTF-8"),
        ("wiki://pages/%ED%B0%AF", "'%ED' is not UTF-8"),
        ("wiki://pages/a b", "a space"),
        ("wiki://pages/a\n", r"control character '\n'"),
        ("wiki://pages/\x7f", r"control character '\x7f'"),
        ("wiki://pages/\x85", r"control character '\x85'"),
        ("wiki://pages/\udc2f", "lone surrogate"),
        ("wiki://pages/{title}", "template expression '{title}'"),
        ("wiki://pages/{", "write it as %7B"),
        ("wiki://pages/a\\b", "write it as %5C"),
    ],
)
def test_a_malformed_uri_is_refused_with_its_cause(check, uri, cause):
    with pytest.raises(UriError, match=re.escape(cause)):
        check(uri)


def test_a_message_quotes_the_uri_and_cuts_it_short():
    with pytest.raises(UriError) as caught:
        check_uri("x://{" + "\n\udc00" * 4000 + "}")
    message = str(caught.value)
    assert len(message) < 1000
    assert message.isprintable()


@pytest.mark.parametrize(
    ("uri", "normal"),
    [
        ("Wiki://pages/n%c3%ba", "wiki://pages/n%C3%BA"),
        ("wiki://pages/nú", "wiki://pages/n%C3%BA"),
        ("wiki://pages/%41%7e%2d", "wiki://pages/A~-"),
        ("wiki://pages/a%2fb%20%25", "wiki://pages/a%2Fb%20%25"),
        ("HTTPS://Kim@Ex%41mple.org/Path?Q#F", "https://Kim@example.org/Path?Q#F"),
        ("http://Example.org", "http://example.org"),
    ],
)
def test_equivalent_spellings_share_a_normal_form(uri, normal):
    check_uri(uri)
    assert normalize_uri(uri) == normal


@pytest.mark.parametrize(
    "uri",
    ["orders://A17", "r://a/../b/./", "r://a%40b@c", "r://%2541", "r://u%CC%81", "urn:A:b", "http://a:80"],
)
def test_what_may_be_data_is_left_alone(uri):
    assert normalize_uri(uri) == uri


FRAGMENTS = [*"aZ/?#@:.+ú", "%2f", "%2F", "%25", "%41", "%c3%ba", "%20", "%40"]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(["r://", "R:", "http://"]), st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_normalizing_is_stable_and_keeps_the_data(scheme, rest):
    uri = scheme + rest
    normal = normalize_uri(uri)
    assert normal.isascii()
    assert normal == normalize_uri(normal) == encode_uri(decode_uri(uri))
    assert not is_plain(uri) or decode_uri(uri) == uri
    if scheme != "http://":
        assert unquote(normal) == scheme.lower() + unquote(rest)
