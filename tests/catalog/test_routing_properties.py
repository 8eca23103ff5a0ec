import string
from contextlib import suppress
from itertools import combinations
from urllib.parse import quote

from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_cluster.catalog.routing import RouteError, Router
from mcp_cluster.protocol.template import Template

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

# Every delimiter in these is one that a value escapes, so all values must come back.
TEMPLATES = [
    Template(text)
    for text in [
        "r://{a}",
        "r://{a}/x/{b}.json",
        "r://{a}:{b},{c}",
        "r://{+a}",
        "r://{a}/{+b}/x/{c}{?d}",
        "r://x{/a}{#b}",
        "r://{a}{/b*}{?c,d*}",
        "r://{a}{;b,c}",
        "r://x{.a}",
        "r://{a}{?b}{&c}",
        "r://x?t={a}{&b}",
        "r://{a:2}/{a}",
    ]
]
TEXT = st.lists(st.sampled_from([*"ab1 /?#&=;,:@+%.-\\ú𝄞\n", "%41", "%2F"]), min_size=1, max_size=5).map("".join)


@st.composite
def filled_templates(draw, text=TEXT):
    template = draw(st.sampled_from(TEMPLATES))
    return template, {
        name: draw(st.lists(text, min_size=1, max_size=3) if name in template.exploded else text)
        for name in template.variables
        if name not in template.optional or draw(st.booleans())
    }


def resolver(*templates):
    router = Router()
    for template in templates:
        router.add_template(template, template, allow_unsafe_paths=True)
    return router.resolve


@seeded
@given(filled_templates())
def test_uri_for_resolves_back_to_its_values(filled):
    template, variables = filled
    assert resolver(template)(template.uri_for(variables))[1] == variables


@seeded
@given(filled_templates(st.text("ab1 /:@.ú", min_size=1, max_size=5)))
def test_a_clients_expansion_resolves_back_to_its_values(filled):
    template, variables = filled
    assert resolver(template)(template.expand(variables))[1] == variables


def respell(text, random):
    """One value, with each character raw or escaped, in either case."""

    def spellings(character):
        escape = "".join(f"%{byte:02x}" for byte in character.encode())
        raw = character if character in string.ascii_letters + "1:@.-ú𝄞" else quote(character, safe="")
        return raw, escape, escape.upper()

    return "".join(random.choice(spellings(character)) for character in text)


@seeded
@given(st.lists(TEXT, min_size=2, max_size=2), st.randoms(use_true_random=False))
def test_keys_are_equal_exactly_when_target_and_variables_are(texts, random):
    resolve = resolver(Template("r://x/{a}{?b,c}"), Template("r://y/{+a}{?b,c}"))
    named = []
    for _ in range(12):
        host = random.choice("xy")
        variables = {name: random.choice(texts) for name in random.choice(["a", "ab", "ac", "abc"])}
        pairs = [f"{name}={respell(value, random)}" for name, value in variables.items() if name != "a"]
        random.shuffle(pairs)
        uri = f"{random.choice('rR')}://{host}/{respell(variables['a'], random)}?{'&'.join(pairs)}"
        _, found, key = resolve(uri.removesuffix("?"))
        assert found == variables
        named.append(((host, variables), key))
    for (one, one_key), (other, other_key) in combinations(named, 2):
        assert (one == other) == (one_key == other_key)


RIVALS = [
    "r://x/{a}",
    "r://x/{b}{?q}",
    "r://x/{a}-1",
    "r://x/{a:1}",
    "r://x/{a}/{b}",
    "r://x/y/{a}",
    "r://x/y{?q}",
    "r://x{/a}",
    "r://x/{+a}",
    "r://{a}",
    "r://{a}/y",
    "r://{a}/long-word",
    "r://{+a}/long-word",
    "R://z/{a}",
    "https://{a}",
    "https://x/{a}",
]


def spelled_out(uri):
    """The same URI, with an escape that makes the router search for it."""
    return f"{uri[:-1]}%{ord(uri[-1]):02X}"


@seeded
@given(st.lists(st.sampled_from(RIVALS), min_size=1, max_size=4, unique=True))
def test_a_plain_uri_resolves_as_its_escaped_spelling_does_among_any_rivals(texts):
    router = Router()
    router.add_exact("r://x/exact?", "exact")
    for text in texts:
        with suppress(RouteError):
            router.add_template(Template(text), text)
        for stem in ("r:/", "r://x", "r://x/y", "r://z", "R://z", "https:/", "https://x"):
            for last in ("y", "Y", "7", "a-1", "long-word", "exact"):
                assert router.resolve(f"{stem}/{last}") == router.resolve(spelled_out(f"{stem}/{last}"))
