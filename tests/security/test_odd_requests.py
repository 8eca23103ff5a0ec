"""Malformed and hostile requests get a clear answer, and leave no trace but a plain log line."""

import json
import re
import socket

import pytest

from mcp_cluster.protocol.client import encode_request, request_headers
from tests.security.workers import KINDS, connect, exchange, head, pair, raw_request, read_reply
from tests.support.processes import run_cli
from tests.support.waiting import wait_until
from tests.support.wire import Stream, call, fetch

HOSTILE = 'a\r\n\r\ndata: {"forged":1}\n\nforged: \x1b[2J\x85\u2028\u202e%s{0}'
BODY = encode_request(1, "prompts/list", {})
CHUNKED = request_headers("prompts/list") | {"Transfer-Encoding": "chunked"}


@pytest.fixture(scope="module")
def workers(tmp_path_factory, redis_url):
    with pair("tests.apps.limited", tmp_path_factory.mktemp("flags"), redis_url) as workers:
        yield workers
    for kind in KINDS:
        assert "Exception in ASGI application" not in workers.output(kind)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def url(workers, kind):
    return f"{workers.origins[kind]}/mcp"


@pytest.fixture
def served(workers):
    return workers.origins["serve"]


@pytest.mark.parametrize(
    "id",
    [2**53, -(2**53), 2**64 + 1, "1.5", "1.0", "1e2", "true", "null", "[]", "{}", f'"{"x" * 257}"'],
    ids=lambda id: str(id)[:24],
)
def test_an_id_that_json_cannot_carry_exactly_is_refused(served, id):
    body = BODY.replace(b'"id":1', f'"id":{id}'.encode())
    reply = fetch(f"{served}/mcp", body, request_headers("prompts/list"))
    assert (reply.status, reply.error["code"]) == (400, -32600)
    assert "id" not in reply.messages[0]


@pytest.mark.parametrize("value", [b"NaN", b"-Infinity", b"1e999", rb'"\ud800"'])
def test_what_is_not_json_is_a_parse_error(served, value):
    body = BODY.replace(b'"id":1', b'"id":' + value)
    assert fetch(f"{served}/mcp", body, request_headers("prompts/list")).error["code"] == -32700


def test_client_text_stays_text_in_frames(workers, url):
    meta = {"progressToken": HOSTILE, "io.modelcontextprotocol/logLevel": "debug"}
    reply = call(url, "tools/call", {"name": "repeat", "arguments": {"a": 1, "b": HOSTILE}, "_meta": meta}, id=HOSTILE)
    progress, log, result = reply.messages
    assert progress["params"]["message"] == log["params"]["data"] == result["id"] == HOSTILE
    assert re.fullmatch(rb"(data: [^\r\n]+\n\n){3}", reply.body)
    with Stream(url, "echo://1", f"echo://{HOSTILE}", id=HOSTILE) as stream:
        workers.cluster.mcp.blocking.resourceUpdated("Limited", "echo://1")
        assert stream.next()["params"]["_meta"] == {"io.modelcontextprotocol/subscriptionId": HOSTILE}


def test_client_text_stays_out_of_headers_and_is_quoted_in_errors(url):
    for reply in (
        call(url, "prompts/get", {"name": HOSTILE}),
        call(url, "prompts/get", {"name": "greet", "arguments": {HOSTILE: "a"}}),
        call(url, "prompts/list", {}, {"Origin": "\x9b2J"}),
        fetch(url, encode_request(1, HOSTILE, {}), request_headers("other")),
        fetch(f"{url}%0d%0aforged:%201"),
    ):
        assert reply.error["message"].isprintable()
        assert "forged" not in str(reply.headers)


def test_client_text_stays_text_in_logs(workers, kind, url):
    uri = "fail://a%0Aforged%0D%1B%5B2J%E2%80%AE%25s-end"
    reference = call(url, "resources/read", {"uri": uri}).error["data"]["reference"]
    wait_until(lambda: re.search(f"{reference}.*ValueError.*%s-end", workers.output(kind), re.DOTALL))
    for line in workers.output(kind).split("\n"):
        assert line.isprintable()
        assert not line.startswith("forged")


def test_a_uri_stays_text_on_the_terminal(workers):
    done = run_cli("publish", "Limited", "-", env=workers.cluster.env, input="echo://%ZZ\x1b]0;title\x07\x9b2J\n")
    assert done.returncode == 1
    assert "title" in done.stderr
    assert done.stderr.rstrip("\n").isprintable()


@pytest.mark.parametrize("data", [b"\x16\x03\x01\x02\x00", b"GET /\xff HTTP/1.1\r\n\r\n", head(CHUNKED) + b"zz\r\n"])
def test_what_is_not_http_is_400(served, data):
    assert exchange(served, data).status == 400


def test_a_bad_body_after_expect_100_continue_is_400(served):
    assert exchange(served, head(CHUNKED | {"Expect": "100-continue"}) + b"zz\r\n").status == 400


def test_a_client_that_leaves_while_its_stream_opens_is_no_error(url):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}})
    session = {"Mcp-Session-Id": fetch(url, body, {"Content-Type": "application/json"}).headers["mcp-session-id"]}
    for _ in range(5):
        with connect(url) as connection:
            connection.sendall(head(session, "GET /mcp"))
            connection.shutdown(socket.SHUT_WR)
            assert not connection.recv(12).startswith(b"HTTP/1.1 5")
        assert call(url, "prompts/list").result  # The fixture looks through the log.


def test_a_trailer_is_not_a_header(served):
    request = head(CHUNKED) + b"%x\r\n%b\r\n0\r\nMcp-Method: other\r\n\r\n" % (len(BODY), BODY)
    assert exchange(served, request).result


def test_an_offer_of_http2_is_declined_and_the_request_answered(served):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    with connect(served) as connection:
        for _ in range(2):
            connection.sendall(raw_request("prompts/list", {}, offer))
            assert read_reply(connection).result
    assert exchange(served, head({}, "CONNECT localhost:1")).status == 405


def test_pipelined_requests_do_not_queue(served):
    with connect(served) as connection:
        connection.sendall(raw_request("prompts/list") * 20)
        first, _, rest = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"connection: close" in first
    assert json.loads(rest)["result"]
