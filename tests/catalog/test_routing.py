import re
from itertools import permutations, product
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from mcp_cluster.catalog.routing import RouteError, Router, UnsafeUriError
from mcp_cluster.protocol.template import Template
from mcp_cluster.protocol.template.form import Form
from mcp_cluster.protocol.uri import UriError

WIKI = "wiki://pages/{title}"
FILES = "files://{+path}"
SHOP = "shop://items{?page,limit}"


def router(*declarations, **options):
    """Each declaration is its own target."""
    made = Router()
    for text in declarations:
        if "{" in text:
            made.add_template(Template(text), text, **options)
        else:
            made.add_exact(text, text)
    return made


@pytest.mark.parametrize(
    ("template", "uri", "variables"),
    [
        (WIKI, "wiki://pages/Road%20Map", {"title": "Road Map"}),
        (WIKI, "wiki://pages/a%2Fb", {"title": "a/b"}),
        (WIKI, "wiki://pages/a%2fb", {"title": "a/b"}),
        (WIKI, "wiki://pages/%252F+..x", {"title": "%2F+..x"}),
        (WIKI, "wiki://pages/a/b", None),
        (WIKI, "wiki://pages/", None),
        (WIKI, "wiki://pages/a?b", None),
        (WIKI, "wiki://pages/a#b", None),
        (WIKI, "wiki://Pages/a", None),
        ("https://Example.org/{a}", "HTTPS://EXAMPLE.ORG/B", {"a": "B"}),
        ("r://café/{a}", "r://caf%c3%a9/1", {"a": "1"}),
        ("r://{a}0", "r://x%20", None),
        ("urn:isbn:{a}", "urn:isbn:1", {"a": "1"}),
        ("r://{a}:{b}", "r://1:2%3A3", {"a": "1", "b": "2:3"}),
        ("r://{a}-{b}", "r://x-y-z", {"a": "x-y", "b": "z"}),
        ("r://{a,b}", "r://1,2", {"a": "1", "b": "2"}),
        ("r://{a}/{a}", "r://1/1", {"a": "1"}),
        ("r://{a}/{a}", "r://1/2", None),
        ("r://{a:2}/{a}", "r://ab/abc", {"a": "abc"}),
        ("r://{a:2}/{a}", "r://a/abc", None),
        ("r://{a:2}", "r://abc", None),
        (FILES, "files://a/b/c.txt", {"path": "a/b/c.txt"}),
        (FILES, "files://a?b#c", {"path": "a?b#c"}),
        (FILES, "files://", None),
        ("r://{+a}/blob/{b}", "r://x/blob/y/blob/z", {"a": "x/blob/y", "b": "z"}),
        ("r://{+a}/blob/{b}", "r://blob/z", None),
        ("r://{a}-{+b}.{c}", "r://1-2-3/4.5.6", {"a": "1", "b": "2-3/4.5", "c": "6"}),
        ("r://{+a}{?v}", "r://x/y?v=1", {"a": "x/y", "v": "1"}),
        ("r://{+a}{#b}", "r://x/y#/z", {"a": "x/y", "b": "/z"}),
        ("r://x{#a}", "r://x#", {"a": ""}),
        ("r://x{#a}", "r://x", {}),
        ("r://{a}{.b}", "r://x.tar.gz", {"a": "x.tar", "b": "gz"}),
        ("r://{a}{.b}", "r://x", {"a": "x"}),
        ("r://{a}{.b*}", "r://x.tar.gz", {"a": "x", "b": ["tar", "gz"]}),
        ("r://x{/a,b}", "r://x/1", {"a": "1"}),
        ("r://x{/a}/y", "r://x/y", {}),
        ("r://x{/a*}", "r://x/1/2%2F3", {"a": ["1", "2/3"]}),
        ("r://x{/a*}", "r://x//1", None),
        ("r://x{/a*}", "r://x", {}),
        ("r://{id}{;a,b}", "r://7;a;b=2", {"id": "7", "a": "", "b": "2"}),
        ("r://{id}{;a}", "r://7;z=1", None),
        ("r://x{;a*}", "r://x;a=1;a=2", {"a": ["1", "2"]}),
        (SHOP, "shop://items?limit=5", {"limit": "5"}),
        (SHOP, "shop://items?limit=5&page=2", {"page": "2", "limit": "5"}),
        (SHOP, "shop://items", {}),
        (SHOP, "shop://items?page=a+b%2B%26", {"page": "a b+&"}),
        (SHOP, "shop://items?page=../x", {"page": "../x"}),
        (SHOP, "shop://items?colour=red", None),
        (SHOP, "shop://items?page=1&page=2", None),
        ("r://x{?a*,b}", "r://x?a=1&b=&a=2", {"a": ["1", "2"], "b": ""}),
        ("r://x?t=1{&a}", "r://x?a=2&t=1", {"a": "2"}),
        ("r://x?t=1{&a}", "r://x?a=2", None),
        ("r://x?t={a}", "r://x", None),
        ("r://x?{+a}", "r://x?b=1&c", {"a": "b=1&c"}),
        ("r://{id}{?a}{&b,c}", "r://7&b=1%26&c=2", {"id": "7", "b": "1&", "c": "2"}),
        ("r://{id}{?a}{&b}", "r://7&", {"id": "7&"}),
        ("r://x{&a}", "r://x&a=1", {"a": "1"}),
    ],
)
def test_a_template_reads_its_variables(template, uri, variables):
    found = router(template).resolve(uri)
    assert (found and found[1]) == variables


@pytest.mark.parametrize(("uri", "cause"), [("%ZZ", "%ZZ"), ("%FF", "%FF"), ("{title}", "template")])
def test_a_malformed_uri_raises(uri, cause):
    with pytest.raises(UriError, match=cause):
        router(WIKI).resolve(f"wiki://pages/{uri}")


@pytest.mark.parametrize(
    ("template", "uri"),
    [
        (WIKI, "wiki://pages/..%2F..%2Fkeys"),
        (WIKI, "wiki://pages/%2Fkeys"),
        (WIKI, "wiki://pages/a%00"),
        (WIKI, "wiki://pages/.."),
        (WIKI, "wiki://pages/%2e%2E"),
        (WIKI, "wiki://pages/a%5C..%5Cb"),
        (WIKI, "wiki://pages/%5Ckeys"),
        (WIKI, "wiki://pages/C:%5Ckeys"),
        (FILES, "files:///etc/passwd"),
        (FILES, "files://C:/keys"),
        (FILES, "files://a/../b"),
        (FILES, "files://a?/../b"),
        ("r://x{/a*}", "r://x/a/.."),
        ("r://{a}.json", "r://...json"),
        ("r://x{;a}", "r://x;a=.."),
        ("r://x{#a}{/b}", "r://x#a//"),
    ],
)
def test_a_path_variable_cannot_leave_its_folder_unless_allowed(template, uri):
    with pytest.raises(UnsafeUriError) as caught:
        router(template).resolve(uri)
    assert caught.value.target == template
    assert router(template, allow_unsafe_paths=True).resolve(uri)[0] == template


@pytest.mark.parametrize(
    ("declaration", "spellings", "others"),
    [
        (WIKI, ["wiki://pages/n%C3%BA", "wiki://pages/nú", "WIKI://pages/n%c3%ba"], ["wiki://pages/nu"]),
        ("crm://p/{mail}", ["crm://p/kim@example.org", "crm://p/kim%40example.org"], ["crm://p/kim%2540"]),
        ("orders://{id}", ["orders://a", "orders://%61"], ["orders://A"]),
        (FILES, ["files://a/b", "files://a%2Fb"], ["files://a/b/", "files://a/./b"]),
        ("r://x{?a,b}", ["r://x?a=1&b=2", "r://x?b=2&a=1&"], ["r://x?a=2&b=1", "r://x?a=1"]),
        ("r://x{?a,b}", ["r://x", "r://x?"], ["r://x?a=", "r://x?b="]),
        ("r://x?a={a}&b={b}", ["r://x?a=1&b=2", "r://x?b=2&a=1"], ["r://x?b=1&a=2"]),
        ("r://{a:3}/{b:3}", ["r://x/yy"], ["r://yy/x"]),
        ("r://nú", ["r://nú", "R://%6e%c3%ba", "r://n%C3%BA"], []),
    ],
)
def test_a_key_is_shared_by_spellings_and_by_nothing_else(declaration, spellings, others):
    resolve = router(declaration).resolve
    assert len({resolve(uri)[2] for uri in spellings}) == 1
    assert len({resolve(uri)[2] for uri in spellings + others}) == 1 + len(others)


def test_equal_variables_of_two_targets_have_two_keys():
    resolve = router("a://{id}", "b://{id}").resolve
    assert resolve("a://1")[2] != resolve("b://1")[2]


@pytest.mark.parametrize("declaration", ["r://x/1", "r://x{/a*}"])
def test_the_variables_are_the_callers_to_keep(declaration):
    resolve = router(declaration).resolve
    resolve("r://x/1")[1]["mine"] = 1
    assert "mine" not in resolve("r://x/1")[1]


@pytest.mark.parametrize(
    ("uri", "best_first"),
    [
        ("r://x/7.json", ["r://x/7.json", "r://x/{id}.json", "r://x/{id}{.f}", "r://x/{id}", "r://{+p}"]),
        ("r://x/y", ["r://x/{a}", "r://{a}/y", "r://x/{+p}", "r://{a}/{b}"]),
        ("r://x/raw", ["r://{+p}/raw", "r://{a}/{+p}"]),
        ("r://x/7", ["r://x/{a}", "r://x/{a}{?b}", "r://x/{+a}"]),
        ("r://x/7", ["r://x/{a}", "r://x{/a}"]),
        ("r://x?t=1", ["r://x?t=1{&a}", "r://x?t={t}", "r://x{?t}", "r://{+p}{?t}", "r://{+p}"]),
        ("r://a@b", ["r://a@b", "r://{a}"]),
        # No spelling gets round the resource that serves the plain one.
        ("r://a%40b", ["r://a@b", "r://{a}"]),
        ("r://a@b", ["r://a%40b", "r://{a}"]),
        ("r://x?b=2&a=1", ["r://x?a=1&b=2", "r://x{?a,b}"]),
        ("r://secret%2Fkey", ["r://secret/key", "r://secret/{a}", "r://{+p}"]),
    ],
)
def test_the_most_specific_wins_in_any_order(uri, best_first):
    for start in range(len(best_first)):
        for order in permutations(best_first[start:]):
            assert router(*order).resolve(uri)[0] == best_first[start]


def test_a_later_declaration_counts_after_a_resolve():
    made = router("r://{a}")
    assert made.resolve("r://a%40b")[0] == "r://{a}"
    made.add_exact("r://a@b", "exact")
    assert made.resolve("r://a%40b")[0] == "exact"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("r://x/{a}", "r://x/{b}"),
        ("r://x/{a}", "R://%78/{a}"),
        ("r://x{?a,b}", "r://x{?b}{&a}"),
        ("r://x{/a,b}", "r://x{/c}{/d}"),
        ("r://nú", "r://n%c3%ba"),
    ],
)
def test_a_clash_names_the_earlier_target(first, second):
    with pytest.raises(RouteError) as caught:
        router(first, second)
    assert caught.value.other == first


@pytest.mark.parametrize(
    ("declaration", "fix"),
    [
        ("guide", "no scheme"),
        ("r://a b", "%20"),
        ("/x/{a}", "literal scheme"),
        ("{a}://x", "literal scheme"),
        ("r://{a}{b}", "match(uri)"),
        ("r://{+a}/{+b}", "match(uri)"),
        ("r://x{/a*}{/b*}", "match(uri)"),
        ("r://{a}{/a*}", "match(uri)"),
        ("r://x{?a}/y", "match(uri)"),
        ("r://x?a=1{&a}", "match(uri)"),
        ("r://x{?a}{?b}", "{&...}"),
        ("r://x{;a,b,c,d,e,f,g}", "1024"),
    ],
)
def test_a_declaration_that_cannot_be_routed_says_how_to_fix_it(declaration, fix):
    with pytest.raises(RouteError, match=re.escape(fix)) as caught:
        router(declaration)
    assert caught.value.other is None


def test_a_template_declared_as_an_exact_uri_is_refused():
    with pytest.raises(RouteError, match="uri_template"):
        Router().add_exact("r://{a}", None)


@pytest.mark.parametrize(
    ("template", "uri"),
    [
        ("r://vN/{a}", "r://vN/1.0"),
        ("r://{a}/vN", "r://1/vN"),
        ("r://{a}.vN", "r://1.vN"),
        ("r://vN-{a}", "r://vN-1"),
        ("r://{a}-vN-{b}", "r://1-vN-2"),
        ("r://{+a}/vN", "r://1/2/vN"),
        ("r://x?t=vN{&a}", "r://x?a=1&t=vN"),
        ("r://x{?page,vN}", "r://x?page=1&vN=2"),
    ],
)
def test_only_a_few_of_many_templates_are_tried(template, uri, monkeypatch):
    tried = []
    read = Form.read
    monkeypatch.setattr(Form, "read", lambda form, *parts: tried.append(form) or read(form, *parts))
    numbers = list(map(str, range(300)))
    made = router(*(template.replace("N", number) for number in numbers))
    for number in numbers:
        tried.clear()
        assert made.resolve(uri.replace("N", number))[0] == template.replace("N", number)
        assert 1 <= len(tried) <= 3


def test_templates_that_share_each_of_their_words_are_told_apart():
    grid = [f"r://{{a}}.x{x}/{{b}}.y{y}/{{c}}.z{z}" for x, y, z in product(["1", "11", "2", "3"], repeat=3)]
    made = router(*grid)
    assert [made.resolve(text.format(a="a.x2", b="b", c="c"))[0] for text in grid] == grid


def test_a_near_miss_does_not_backtrack():
    # A backtracking matcher would try some 10**18 cuts.
    assert router("r://{a}-{b}-{c}-{d}-{e}-{f}!{g}").resolve("r://" + "-" * 8000) is None


def search(uri):
    parts = urlsplit(uri)
    pairs = parse_qsl(parts.query, keep_blank_values=True)
    return {"q": pairs[0][1]} if parts.netloc == "search" and pairs else None


def test_match_serves_every_spelling_under_one_key():
    resolve = router("demo://search{?q}", match=search).resolve
    spellings = [
        "demo://search?q=n%C3%BA%20a%40b",
        "DEMO://se%61rch?q=nú+a@b",
        "demo://search?%71=n%c3%ba+a@b",
    ]
    found = [resolve(uri) for uri in spellings]
    assert [variables for _, variables, _ in found] == [{"q": "nú a@b"}] * 3
    assert len({key for _, _, key in found}) == 1
    assert resolve("demo://search?q=other")[2] != found[0][2]


@pytest.mark.parametrize("uri", ["demo://search?q=a&x=1", "demo://search/x?q=a", "demo://search?q=a#b"])
def test_a_partial_match_is_no_match(uri):
    assert router("demo://search{?q}", match=search).resolve(uri) is None


def test_match_may_return_a_mapping_or_numbers():
    def match(uri):
        return {"filters": {name: int(value) for name, value in parse_qsl(urlsplit(uri).query)}}

    resolve = router("r://x{?filters*}", match=match).resolve
    assert resolve("r://x?a=1&b=2")[1] == {"filters": {"a": 1, "b": 2}}
    assert resolve("r://x?a=1&b=2")[2] == resolve("r://x?b=2&a=1")[2] != resolve("r://x?a=2&b=1")[2]


def test_match_sees_only_uris_with_the_literal_prefix():
    seen = []
    made = router("r://x/ab{a}{b}", match=seen.append)
    for uri in ["r://x/a1", "r://y/ab1", "s://x/ab1", "r://x/ab1/2"]:
        assert made.resolve(uri) is None
    assert seen == ["r://x/ab1/2"]


def test_match_is_ranked_and_guarded_like_any_template():
    made = router("r://{+p}", "r://x/{a}.json")
    made.add_template(Template("r://x/{+a}"), "by hand", match=lambda uri: {"a": unquote(uri[6:])})
    assert made.resolve("r://x/%2541")[:2] == ("by hand", {"a": "%41"})
    assert made.resolve("r://x/1.json")[0] == "r://x/{a}.json"
    with pytest.raises(UnsafeUriError):
        made.resolve("r://x/a/../b")


def test_match_is_found_among_many_whatever_stands_between_its_literals():
    made = router(*(f"r://x{{?a}}v{number}" for number in range(9)), match=lambda uri: {"a": "1"})
    assert made.resolve("r://x?a=1v7")[0] == "r://x{?a}v7"


def raise_uri_error(uri):
    raise UriError("from the matcher")


@pytest.mark.parametrize(
    "match", [lambda uri: {"other": "1"}, lambda uri: ["a"], lambda uri: {"a": object()}, raise_uri_error]
)
def test_a_broken_match_is_not_the_clients_fault(match):
    with pytest.raises(RuntimeError, match=re.escape("match() for 'r://{a}'")):
        router("r://{a}", match=match).resolve("r://1")
