import json
import subprocess
import sys

from tests.hosts.session import ANSWER
from tests.support.processes import free_port, running
from tests.support.schema import check_message

VERSION = "2025-06-18"


def test_a_session_on_stdio_subscribes_unsubscribes_is_asked_and_cancels(desk):
    command = [sys.executable, "-m", "mcp_cluster", "stdio", "tests.apps.desk", "desk"]
    with running(command, desk.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)

        def receive(method=None):
            message = json.loads(process.stdout.readline())
            check_message(method, message, VERSION)
            return message

        def call(method, id=1, **params):
            send(id=id, method=method, params=params)
            return receive(method)

        assert call("ping")["result"] == {}
        hello = {"protocolVersion": VERSION, "capabilities": {"elicitation": {}}}
        assert call("initialize", **hello)["result"]["protocolVersion"] == VERSION
        assert call("initialize", **hello)["error"]["code"] == -32600

        for method, uri in [("subscribe", "notes://1"), ("subscribe", "notes://2"), ("unsubscribe", "notes://1")]:
            assert call(f"resources/{method}", uri=uri)["result"] == {}
        desk.mcp.blocking.resourceUpdated("Desk", "notes://1", "notes://2")
        assert receive()["params"] == {"uri": "notes://2"}

        abandoned, kept = (call("tools/call", id, name="greet") for id in ("abandoned", "kept"))
        send(method="notifications/cancelled", params={"requestId": "abandoned"})
        for question in (abandoned, kept):
            send(id=question["id"], result=ANSWER)
        assert receive("tools/call")["id"] == "kept"
        process.stdin.close()
        assert process.stdout.read() == ""


def test_a_session_on_stdio_outlives_an_outage_and_is_told_to_read_again():
    command = [sys.executable, "-m", "mcp_cluster", "stdio", "tests.apps.desk", "desk"]
    env = {"MCP_REDIS_URL": f"redis://127.0.0.1:{free_port()}", "MCP_BUS_GRACE": "0.01"}
    with running(command, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        messages = map(json.loads, process.stdout)

        def call(id, method, **params):
            message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            print(json.dumps(message), file=process.stdin, flush=True)
            return next(each for each in messages if each.get("id") == id)["result"]

        assert call(1, "initialize", protocolVersion=VERSION, capabilities={})
        assert call(2, "resources/subscribe", uri="notes://1") == {}
        for _ in range(2):
            assert any(each["params"] == {"uri": "notes://1"} for each in messages)
        assert call(3, "resources/read", uri="notes://1")["contents"]
