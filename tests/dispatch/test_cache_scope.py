"""A result that depends on the caller is never public."""

import pytest

from mcp_cluster import CacheHint, Identity, McpRequest, ResourceMember, Service
from tests.support.declaring import CheckedClient, prompt, resource, server, serving

PUBLIC = CacheHint(60_000, "public")
LISTS = ("resources/list", "resources/templates/list", "prompts/list", "tools/list")


def hint(result):
    return result["ttlMs"], result["cacheScope"]


async def page_hints(client):
    pages = [await client.request("resources/list")]
    while "nextCursor" in pages[-1]:
        pages.append(await client.request("resources/list", {"cursor": pages[-1]["nextCursor"]}))
    return list(map(hint, pages))


def items(count):
    return [resource(f"r://{n}", f"Item{n}") for n in range(count)]


async def test_hints_default_to_zero_and_private():
    async with serving(resource("r://a"), prompt()) as client:
        results = [await client.request(method) for method in ("server/discover", *LISTS)]
        assert {hint(each) for each in [*results, await client.readResource("r://a")]} == {(0, "private")}


async def test_a_servers_hint_covers_its_lists_and_a_resources_covers_its_reads():
    app = server(resource("r://a"), resource("r://b", "B", cache=CacheHint(5, "public")), cache=PUBLIC)
    async with CheckedClient(app, identity=Identity("kim")) as client:
        assert {hint(await client.request(method)) for method in ("server/discover", *LISTS)} == {(60_000, "public")}
        assert hint(await client.readResource("r://a")) == (0, "private")
        assert hint(await client.readResource("r://b")) == (5, "public")


@pytest.mark.parametrize(
    ("attribute", "scope"),
    [
        *((name, "private") for name in ("identity", "headers", "params", "meta", "client_capabilities")),
        *((name, "public") for name in ("uri", "uri_variables")),
    ],
)
@pytest.mark.parametrize("reader", ["handler", "service"])
async def test_a_read_that_looks_at_the_caller_is_private(attribute, scope, reader):
    class Looker:
        def __init__(self, request: McpRequest):
            getattr(request, attribute)

    def handler(self, request: McpRequest):
        return str(Looker(request))

    def service(self, looker: Looker):
        return ""

    declared = resource("r://a", cache=PUBLIC, handle=locals()[reader])
    async with serving(declared, services=[Service(Looker, scope="request")]) as client:
        assert hint(await client.readResource("r://a")) == (60_000, scope)


@pytest.mark.parametrize("hook", ["shouldRegister", "authorize"])
async def test_an_access_hook_makes_the_read_and_every_page_of_its_list_private(hook):
    guarded = resource("r://z", cache=PUBLIC, **{hook: lambda self: True})
    async with CheckedClient(server(*items(4), guarded, cache=PUBLIC), page_size=2) as client:
        assert hint(await client.readResource("r://z")) == (60_000, "private")
        assert await page_hints(client) == [(60_000, "private")] * 3
        assert hint(await client.request("prompts/list")) == (60_000, "public")


async def test_members_make_every_page_private():
    rows = resource("z://{id}", members=lambda self, after, limit: [] if after else [ResourceMember(1, {"id": 1})])
    async with CheckedClient(server(*items(2), rows, cache=PUBLIC), page_size=2) as client:
        assert await page_hints(client) == [(60_000, "private")] * 2


@pytest.mark.parametrize(("identity", "scope"), [(None, "public"), (Identity("kim"), "private")])
async def test_pages_with_a_signed_in_callers_cursor_are_private(identity, scope):
    async with CheckedClient(server(*items(5), cache=PUBLIC), identity=identity, page_size=2) as client:
        assert await page_hints(client) == [(60_000, scope)] * 3


async def test_a_cached_page_never_outlives_its_cursor():
    async with CheckedClient(server(*items(3), cache=PUBLIC), page_size=2, cursor_ttl=100) as client:
        assert await page_hints(client) == [(50_000, "public"), (60_000, "public")]
