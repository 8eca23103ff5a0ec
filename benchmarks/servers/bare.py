"""About the least that uvicorn can cost: no validation, no access checks and no back-pressure."""

from collections import defaultdict

import orjson

from benchmarks.servers.relay import with_relay
from benchmarks.servers.shape import Shape

TEXT = Shape.from_environment().text()
FRAME = (
    b'data: {"jsonrpc":"2.0","method":"notifications/%b","params":{%b,'
    b'"_meta":{"io.modelcontextprotocol/subscriptionId":'
)
listeners = defaultdict(dict)  # URI -> transport -> the end of its frames


async def deliver(uris):
    pending = defaultdict(list)
    for uri in uris:
        if uri not in listeners:
            continue
        head = FRAME % (b"resources/updated", b'"uri":' + orjson.dumps(uri))
        if len(uris) == 1:
            for transport, tail in listeners[uri].items():
                transport.write(b"%x\r\n%b%b\r\n" % (len(head) + len(tail), head, tail))
        else:
            for listener in listeners[uri].items():
                pending[listener].append(head)
    for (transport, tail), heads in pending.items():
        frames = tail.join(heads) + tail
        transport.write(b"%x\r\n%b\r\n" % (len(frames), frames))


async def listen(request, receive, send):
    wanted = request["params"]["notifications"]
    tail = orjson.dumps(request["id"]) + b"}}}\n\n"
    head = FRAME % (b"subscriptions/acknowledged", b'"notifications":' + orjson.dumps(wanted))
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    await send({"type": "http.response.body", "body": head + tail, "more_body": True})
    transport = send.__self__.transport
    for uri in wanted["resourceSubscriptions"]:
        listeners[uri][transport] = tail
    await receive()
    for uri in wanted["resourceSubscriptions"]:
        del listeners[uri][transport]


async def serve(scope, receive, send):
    message = await receive()
    if scope["type"] == "lifespan":
        await send({"type": "lifespan.startup.complete"})
        await receive()
        return
    body = message["body"]
    while message["more_body"]:
        message = await receive()
        body += message["body"]
    request = orjson.loads(body)
    if request["method"] == "subscriptions/listen":
        await listen(request, receive, send)
        return
    contents = [{"uri": request["params"]["uri"], "mimeType": "text/plain", "text": TEXT}]
    body = orjson.dumps({"jsonrpc": "2.0", "id": request["id"], "result": {"contents": contents}})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


app = with_relay(serve, deliver)
