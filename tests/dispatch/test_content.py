"""What a read gives back."""

import json
from base64 import b64decode
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import msgpack
import pytest

from mcp_cluster import McpError, McpResponse, NotFound
from tests.support.declaring import refusal, resource, serving

URI = "r://it"


@dataclass
class Price:
    amount: Decimal
    day: date


PRICE, AS_DATA = Price(Decimal("1.50"), date(2030, 1, 2)), {"amount": "1.50", "day": "2030-01-02"}


async def read(outcome, mime_type=None):
    def handle(self):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async with serving(resource(URI, mime_type=mime_type, handle=handle)) as client:
        return await client.readResource(URI)


@pytest.mark.parametrize(
    ("response", "declared", "content"),
    [
        (McpResponse.text("ü\u2028"), None, {"mimeType": "text/plain", "text": "ü\u2028"}),
        (McpResponse.text("# A"), "text/markdown", {"mimeType": "text/markdown", "text": "# A"}),
        ("", None, {"mimeType": "text/plain", "text": ""}),
        (McpResponse.structured([1]), None, {"mimeType": "application/json", "text": "[1]"}),
        (McpResponse.structured("a"), "text/plain", {"mimeType": "application/json", "text": '"a"'}),
        (McpResponse.structured({}), "application/ld+json", {"mimeType": "application/ld+json", "text": "{}"}),
        (McpResponse.resource(URI, [1]), "application/geo+json", {"mimeType": "application/geo+json", "text": "[1]"}),
        (McpResponse.resource(URI, "[1]", "application/json"), None, {"mimeType": "application/json", "text": "[1]"}),
        (McpResponse.resource(URI, b"\0\1"), None, {"mimeType": "application/octet-stream", "blob": "AAE="}),
        (McpResponse.resource(URI, b"\0\1", "image/png"), "text/plain", {"mimeType": "image/png", "blob": "AAE="}),
    ],
)
async def test_content_takes_the_requested_uri_and_the_declared_type(response, declared, content):
    assert (await read(response, declared))["contents"] == [{"uri": URI, **content}]


@pytest.mark.parametrize("response", [McpResponse.structured(PRICE), McpResponse.resource(URI, PRICE)])
async def test_json_is_text_and_messagepack_is_binary(response):
    result = await read(response, "application/json; charset=utf-8")
    assert json.loads(result["contents"][0]["text"]) == AS_DATA
    assert "structuredContent" not in result
    for mime_type in ("application/msgpack", "application/x-msgpack", "application/vnd.shop+msgpack"):
        [content] = (await read(response, mime_type))["contents"]
        assert (content["mimeType"], msgpack.unpackb(b64decode(content["blob"]))) == (mime_type, AS_DATA)


async def test_one_read_may_give_several_contents_returned_or_yielded():
    parts = [McpResponse.text("index"), McpResponse.resource("r://it/logo", b"\0", "image/png")]

    def stepwise(self):
        yield from parts

    async def awaited(self):
        for part in parts:
            yield part

    for handle in (lambda self: parts, stepwise, awaited):
        async with serving(resource(URI, handle=handle)) as client:
            assert [each["uri"] for each in (await client.readResource(URI))["contents"]] == [URI, "r://it/logo"]


async def test_meta_goes_to_the_result_or_to_the_content_and_the_original_is_unchanged():
    shared = McpResponse.text("a")
    result = await read(shared.withMeta({"a": 1}).withMeta({"com.example/b": {2}}).withContentMeta({"c": None}))
    assert (result["_meta"]["a"], result["_meta"]["com.example/b"]) == (1, [2])
    assert result["contents"][0]["_meta"] == {"c": None}
    assert "_meta" not in (await read(shared))["contents"][0]


@pytest.mark.parametrize(
    ("outcome", "logged"),
    [
        (RuntimeError("the password is hunter2"), "hunter2"),
        (McpResponse.image(b"x"), "cannot return image content"),
        (McpResponse.audio(b"x"), "cannot return audio content"),
        (McpResponse.resourceLink(URI, "it"), "cannot return link content"),
        (McpResponse.resource(URI, {}, "text/plain"), "cannot be sent as text/plain"),
        (McpResponse.resource("no scheme", "a"), "Invalid URI"),
        (McpResponse.structured(float("nan")), "JSON cannot carry nan"),
        (McpResponse.text("a").withMeta({"not a key": 1}), "each key of withMeta"),
        (McpError("Bad.", data=object()), "JSON serializable"),
        (None, "raise NotFound"),
    ],
)
async def test_a_handlers_fault_is_logged_and_the_client_gets_only_a_reference(outcome, logged, caplog):
    error = await refusal(read(outcome))
    assert (error.code, error.message) == (-32603, f"Internal error (reference {error.data['reference']}).")
    assert logged in caplog.text
    assert error.data["reference"] in caplog.text


@pytest.mark.parametrize("outcome", [NotFound(), []])
async def test_a_missing_record_is_not_found_and_never_empty_contents(outcome):
    error = await refusal(read(outcome))
    assert (error.code, error.data) == (-32602, {"uri": URI})


async def test_an_expected_failure_is_a_protocol_error_and_never_an_is_error_result():
    error = await refusal(read(McpResponse.error("The archive is closed.")))
    assert (error.code, error.message) == (-32603, "The archive is closed.")
    error = await refusal(read(McpError("Pick a later year.", data={"from": 2020})))
    assert (error.code, error.message, error.data) == (-32602, "Pick a later year.", {"from": 2020})


async def test_size_is_no_read_limit():
    async with serving(resource(URI, size=1, handle=lambda self: "longer")) as client:
        assert await client.text(URI) == "longer"
