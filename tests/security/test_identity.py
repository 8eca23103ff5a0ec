"""Who gets in: under `serve`, and mounted at /api in a host application under plain uvicorn."""

import json
import shutil
import time
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest

from mcp_cluster import ConfigurationError, McpApp, Server
from mcp_cluster.protocol.client import encode_request, request_headers
from tests.security.issuer import running_issuer
from tests.security.workers import KINDS, exchange, pair, raw_request, someone
from tests.support.processes import free_port, running
from tests.support.waiting import wait_until
from tests.support.wire import Stream, bearer, call, fetch

METADATA = "/.well-known/oauth-protected-resource"
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def vault(tmp_path_factory, redis_url, issuer):
    settings = {
        "JWKS_URL": issuer.url,
        "MCP_ALLOWED_ORIGINS": "https://a.example, https://b.example/",
        "MCP_ACCESS_TIMEOUT": 3,
        "MCP_REVERIFY_INTERVAL": 0.2,
    }
    with pair("tests.apps.guarded", tmp_path_factory.mktemp("flags"), redis_url, "host", **settings) as workers:
        workers.origins["uvicorn"] += "/api"
        yield workers


@pytest.fixture(params=KINDS)
def base(vault, request):
    return vault.origins[request.param]


def read(url, headers=None):
    return call(url, "resources/read", {"uri": "open://1"}, headers)


def who(url, headers=None):
    return read(url, headers).result["contents"][0]["text"]


@pytest.mark.parametrize("header", [None, "Basic a2ltOg==", "kim"])
def test_no_token_gets_a_challenge_that_leads_to_the_metadata(base, header):
    reply = read(f"{base}/mcp", {"Authorization": header})
    assert reply.status == 401
    assert reply.headers["www-authenticate"] == f'Bearer scope="read", resource_metadata="{base}{METADATA}/mcp"'
    assert json.loads(fetch(f"{base}{METADATA}/mcp").body) == {
        "resource": f"{base}/mcp",
        "authorization_servers": ["https://login.example"],
        "scopes_supported": ["read"],
        "bearer_methods_supported": ["header"],
    }


@pytest.mark.parametrize("path", ["/mcp", "/blocking"])
@pytest.mark.parametrize(
    ("how", "status", "error"),
    [
        ("deny", 401, "invalid_token"),
        ("narrow", 403, "insufficient_scope"),
        *((how, 503, None) for how in ("raise", "exit", "cancel", "truthy")),
    ],
)
def test_only_a_verified_token_with_enough_scope_gets_in(vault, base, path, how, status, error):
    subject = someone()
    assert who(base + path, {"Authorization": f"bearer  {subject}"}) == subject
    vault.flag(f"token.{subject}", how)
    reply = read(base + path, bearer(subject))
    assert (reply.status, reply.error["code"]) == (status, status)
    if error:
        assert reply.headers["www-authenticate"].startswith(f'Bearer error="{error}", scope="read", resource_metadata=')
    else:
        assert reply.headers["retry-after"]


@pytest.mark.parametrize("token", ["", "kim~1", "kim~nan"])
def test_an_empty_or_expired_token_is_invalid(base, token):
    assert "invalid_token" in read(f"{base}/mcp", bearer(token)).headers["www-authenticate"]


def test_older_clients_need_a_token_too(base):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}})
    headers = {"Content-Type": "application/json"}
    assert fetch(f"{base}/mcp", body, headers).status == 401
    session = {"Mcp-Session-Id": fetch(f"{base}/mcp", body, headers | bearer("kim")).headers["mcp-session-id"]}
    assert [fetch(f"{base}/mcp", None, session, verb).status for verb in ("GET", "DELETE")] == [401, 401]
    assert fetch(f"{base}/mcp", None, session | bearer("lee"), "DELETE").status == 404


def test_a_verifier_that_hangs_lets_nobody_in(vault):
    vault.flag(f"token.{(subject := someone())}", "hang")
    reply = read(f"{vault.origins['serve']}/blocking", bearer(subject))
    vault.flag(f"token.{subject}", "")
    assert reply.status == 503
    assert "MCP_ACCESS_TIMEOUT=3" in reply.error["message"]


def test_anonymous_callers_are_let_in_by_choice_but_a_bad_token_is_not(base):
    assert who(f"{base}/either") == "nobody"
    assert who(f"{base}/either", bearer("kim")) == "kim"
    assert read(f"{base}/either", bearer("kim~1")).status == 401


def test_the_host_applications_user_is_the_identity_and_is_checked_again(vault):
    url, name = f"{vault.origins['uvicorn']}/hosted", someone()
    assert read(url).status == 401
    assert who(url, {"Cookie": f"user={name}"}) == name
    with Stream(url, "open://1", headers={"Cookie": f"user={name}"}) as stream:
        vault.flag(f"token.{name}", "deny")
        assert stream.end_reason() == "token-rejected"


def test_a_rotated_key_works_at_once_and_ends_the_old_keys_streams(issuer, base):
    url, old = f"{base}/jwt", bearer(issuer.token())
    assert json.loads(fetch(f"{base}{METADATA}/jwt").body)["authorization_servers"] == ["https://login.example"]
    with Stream(url, "open://1", headers=old) as stream:
        issuer.rotate()
        assert who(url, bearer(issuer.token(sub="lee"))) == "lee"
        assert stream.end_reason() == "token-rejected"
    assert read(url, old).status == 401


def test_a_slow_issuer_holds_up_only_tokens_with_an_unknown_key(vault, issuer):
    url = f"{vault.origins['serve']}/jwt"
    assert who(url, bearer(issuer.token())) == "kim"
    issuer.may_answer.clear()
    try:
        assert read(url, bearer(issuer.token(key_id="new"))).status == 503
        assert who(url, bearer(issuer.token(exp=time.time() + 99))) == "kim"
    finally:
        issuer.may_answer.set()


@pytest.mark.parametrize(
    "origin",
    ["https://c.example", "null", "", "http://a.example", "https://a.example:8443", "http://localhost.example"],
)
def test_another_origin_is_403_even_with_a_token(base, origin):
    reply = read(f"{base}/mcp", bearer("kim") | {"Origin": origin})
    assert reply.status == 403
    assert "MCP_ALLOWED_ORIGINS" in reply.error["message"]
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("origin", ["https://a.example", "https://b.example", "http://localhost:6274", "http://[::1]"])
def test_an_allowed_origin_gets_cors_on_preflights_replies_challenges_and_streams(base, origin):
    url, page = f"{base}/mcp", {"Origin": origin}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,mcp-param-x"}
    preflight, challenge = fetch(url, None, page | asked, "OPTIONS"), read(url, page)
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (200, "authorization,mcp-param-x")
    assert "www-authenticate" in challenge.headers["access-control-expose-headers"]
    with Stream(url, "open://1", headers=page | bearer("kim")) as stream:
        others = read(url, page | bearer("kim")), fetch(f"{base}{METADATA}/mcp", None, page), stream.response
    assert {each.headers["access-control-allow-origin"] for each in (preflight, challenge, *others)} == {origin}


def test_the_challenge_names_the_proxys_address_and_takes_no_markup_from_it(base):
    def challenge(headers):
        return read(f"{base}/mcp", headers).headers["www-authenticate"].partition("resource_metadata=")[2]

    rest = f"{urlsplit(base).path}{METADATA}/mcp"
    assert challenge({"Host": "mcp.example", "X-Forwarded-Proto": "https"}) == f'"https://mcp.example{rest}"'
    assert challenge({"X-Forwarded-Host": 'a", error="x'}) == f'"http://localhost{rest}"'


@pytest.mark.parametrize("public_url", ["https://mcp.example/v1/", "https://mcp.example/v1/mcp"])
async def test_the_public_url_may_include_the_endpoints_path(public_url):
    mcp = McpApp(redis_url="memory://", public_url=public_url)
    mcp.web("/mcp", type("Empty", (Server,), {}), auth=lambda token: None)
    async with mcp.lifespan(), httpx.AsyncClient(transport=httpx.ASGITransport(mcp.asgi())) as client:
        assert (await client.get(f"http://inside{METADATA}/mcp")).json()["resource"] == "https://mcp.example/v1/mcp"


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_the_defaults_work_behind_a_bare_nginx(vault, tmp_path):
    port, temporary = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {" ".join(f"{name}_temp_path .;" for name in temporary)}
            server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {vault.origins["serve"]}; }} }}
        }}""")

    def answers():
        with suppress(OSError):
            return fetch(f"http://127.0.0.1:{port}/healthz")

    with running([NGINX, "-p", str(tmp_path), "-c", "nginx.conf", "-e", "stderr"]):
        wait_until(answers)
        with Stream(f"http://127.0.0.1:{port}/mcp", "open://1", headers=bearer("kim")) as stream:
            vault.cluster.mcp.blocking.resourceUpdated("Vault", "open://1")
            assert stream.next_uri() == "open://1"


def test_a_repeated_authorization_header_is_refused(vault):
    request = raw_request("prompts/list", {}, {"Authorization": "Bearer kim", "authorization": "Bearer lee"})
    assert "is repeated" in exchange(vault.origins["serve"], request).error["message"]


@pytest.mark.parametrize(
    ("suffix", "headers"),
    [
        ("/", {}),
        ("", {"Accept": "*/*"}),
        ("", {"Accept": None}),
        ("", {"Content-Type": "application/json; charset=utf-8"}),
    ],
)
def test_a_request_as_people_type_it_is_the_clean_request(base, suffix, headers):
    reply = read(f"{base}/either{suffix}", headers)
    assert (reply.status, reply.body) == (200, read(f"{base}/either").body)
    with Stream(f"{base}/either{suffix}", "open://1", headers=headers) as stream:
        assert stream.honoured == {"resourceSubscriptions": ["open://1"]}


def test_a_body_saved_on_windows_is_the_clean_body(base):
    body = b"\xef\xbb\xbf" + encode_request(1, "prompts/list", {}) + b"\r\n"
    assert fetch(f"{base}/either", body, request_headers("prompts/list")).result["prompts"] == []


def test_a_browser_is_told_what_the_endpoint_is(base):
    reply = fetch(f"{base}/mcp", None, {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"})
    assert (reply.status, reply.headers.get_content_type()) == (200, "text/plain")
    assert b"MCP" in reply.body


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scopes": ["read"]}, "would let everybody in"),
        ({"auth": "secret"}, "must be functions"),
        ({"auth": print, "scopes": ['a"b']}, "A scope is"),
        ({"auth": print, "authorization_servers": ["login.example"]}, "URLs"),
    ],
)
def test_a_policy_that_would_not_protect_is_refused(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        McpApp().web("/mcp", type("Empty", (Server,), {}), **options)
