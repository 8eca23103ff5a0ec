"""`mcp-cluster stdio`, as a real process."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from subprocess import PIPE

import anyio
import mcp
import pytest

from mcp_cluster import McpApp
from mcp_cluster.protocol.client import encode_request, listen_params
from mcp_cluster.protocol.meta import SUBSCRIPTION_ID
from tests.support.processes import run_cli, running
from tests.support.schema import ROOT, check_message
from tests.support.waiting import wait_until

ARGUMENTS = ["-m", "mcp_cluster", "stdio"]
BUREAU = ["tests.apps.bureau", "bureau"]


class Peer:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def log(self):
        return self._log.read_text()

    def write(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def next(self):
        message = json.loads(self.process.stdout.readline())
        check_message(None, message)
        return message

    def ask(self, id, uri):
        self.write(encode_request(id, "resources/read", {"uri": uri}))

    def read(self, uri):
        """Also shows that nothing else was on its way."""
        self.ask("read", uri)
        return self.next()["result"]["contents"][0]["text"]

    def listen(self, id, *uris):
        self.write(encode_request(id, "subscriptions/listen", listen_params(list(uris), False)))
        assert self.next()["params"]["notifications"] == {"resourceSubscriptions": list(uris)}

    def next_update(self):
        params = self.next()["params"]
        return params["_meta"][SUBSCRIPTION_ID], params["uri"]

    def cancel(self, id):
        self.write(
            json.dumps({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}).encode()
        )


@contextmanager
def started(folder, target=BUREAU, env=None, cwd=ROOT):
    log = folder / "stderr"
    command = [sys.executable, *ARGUMENTS, *target]
    with log.open("wb") as errors, running(command, env, cwd, stdin=PIPE, stdout=PIPE, stderr=errors) as process:
        yield Peer(process, log)


@pytest.fixture(scope="module")
def job(redis_url):
    return McpApp(redis_url=redis_url, namespace="stdio").blocking


@pytest.fixture(scope="module")
def bureau(redis_url, tmp_path_factory):
    env = {"MCP_REDIS_URL": redis_url, "MCP_NAMESPACE": "stdio", "MCP_MAX_BODY_BYTES": "2000"}
    with started(tmp_path_factory.mktemp("bureau"), env=env) as peer:
        yield peer


def test_nothing_that_prints_or_reads_can_touch_the_stream(bureau):
    assert bureau.read("bureau://noisy") == "read ''"
    for text in ("at import", "by a handler", "to the original", "to the descriptor", "by a child"):
        assert text in bureau.log


def test_the_registered_identity_is_the_callers(bureau):
    assert bureau.read("bureau://owner") == "kim"


def test_listens_hear_the_cluster_until_they_are_cancelled(bureau, job):
    bureau.listen(1, "notes://a")
    bureau.listen("1", "notes://%61", "notes://end")
    job.resourceUpdated("Bureau", "notes://a")
    assert {bureau.next_update(), bureau.next_update()} == {(1, "notes://a"), ("1", "notes://%61")}
    bureau.cancel(1)
    assert bureau.read("notes://b") == "b"
    job.resourceUpdated("Bureau", "notes://a", "notes://end")
    assert [bureau.next_update(), bureau.next_update()] == [("1", "notes://%61"), ("1", "notes://end")]
    bureau.cancel("1")
    assert bureau.read("notes://b") == "b"


def test_a_slow_request_blocks_no_other_and_gets_no_answer_once_cancelled(bureau):
    bureau.ask(5, "bureau://wait/60")
    assert bureau.read("notes://a") == "a"
    bureau.ask(5, "notes://a")
    duplicate = bureau.next()
    assert (duplicate.get("id"), duplicate["error"]["code"]) == (None, -32600)
    for id in (5, 5, "unknown", None, [5]):
        bureau.cancel(id)
    wait_until(lambda: "cancelled" in bureau.log)
    assert bureau.read("notes://a") == "a"


@pytest.mark.parametrize(
    ("line", "code"),
    [(b"{oops", -32700), (b'"\xff"', -32700), (b"[]", -32600), (b'{"id":1}', -32600), (b"x" * 200_000, 413)],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_line_gets_one_error_and_the_next_is_served(bureau, line, code):
    bureau.write(line)
    assert bureau.next()["error"]["code"] == code
    assert bureau.read("notes://a") == "a"


def test_lines_are_whole_however_they_are_cut_and_the_last_needs_no_line_end():
    texts = {id: "ü" * (id % 50 + 1) for id in range(1000)}
    lines = [encode_request(id, "resources/read", {"uri": f"notes://{text}"}) for id, text in texts.items()]
    lines[500] += b" " * 100_000
    done = run_cli("stdio", *BUREAU, input=b"\n".join(lines).decode())
    replies = map(json.loads, done.stdout.splitlines())
    assert {reply["id"]: reply["result"]["contents"][0]["text"] for reply in replies} == texts


def test_a_bom_crlf_and_blank_lines_make_no_difference(bureau):
    bureau.write(b"\r\n \n\xef\xbb\xbf" + encode_request(1, "resources/read", {"uri": "notes://ü\u2028"}) + b" \r")
    assert bureau.next()["result"]["contents"][0]["text"] == "ü\u2028"


def test_a_reader_that_falls_behind_loses_no_answer_or_update(bureau, job):
    bureau.listen("behind", "notes://a")
    for id in range(20):
        bureau.ask(id, "notes://x?times=100000")
    bureau.process.stdout.peek()
    job.resourceUpdated("Bureau", "notes://a")
    assert {bureau.next().get("id") for _ in range(21)} == {*range(20), None}
    bureau.cancel("behind")


@pytest.mark.parametrize("ending", ["input", signal.SIGTERM, signal.SIGINT])
def test_at_the_end_requests_are_answered_listens_are_ended_and_services_close(ending, tmp_path):
    with started(tmp_path) as peer:
        peer.listen(1, "notes://a")
        peer.ask(2, "bureau://touch/a")
        assert {peer.next().get("id"), peer.next().get("id")} == {2, None}
        peer.ask(3, "bureau://wait/0.2")
        wait_until(lambda: "waiting" in peer.log)
        peer.process.stdin.close() if ending == "input" else peer.process.send_signal(ending)
        answer, result, cancelled = peer.next(), peer.next(), peer.next()
        assert (peer.process.stdout.read(), peer.process.wait(20)) == (b"", 0)
    assert (answer["id"], result["id"], result["result"]["resultType"]) == (3, 1, "complete")
    assert (cancelled["method"], cancelled["params"]["requestId"]) == ("notifications/cancelled", 1)
    assert "hear only of changes that this process publishes" in peer.log
    assert "drawer closed" in peer.log


def test_it_exits_when_its_host_stops_reading_for_good(tmp_path):
    with started(tmp_path) as peer:
        peer.process.stdout.close()
        peer.ask(1, "notes://a")
        assert peer.process.wait(20) == 0
    assert "Traceback" not in peer.log and "Exception" not in peer.log


def test_a_file_named_in_full_runs_from_any_folder_and_may_set_its_own_redis(redis_url, tmp_path):
    project = tmp_path / "my.project"
    (project / "routes").mkdir(parents=True)
    (project / "pyproject.toml").touch()
    (project / "config.py").write_text(f"import os\nos.environ.setdefault('MCP_REDIS_URL', {redis_url!r})\n")
    (project / "routes" / "bureau.py").write_text((ROOT / "tests/apps/bureau.py").read_text())
    (project / "routes" / "ai.py").write_text("import config, bureau\n")
    target = [str(project / "routes" / "ai.py"), "bureau"]
    with started(tmp_path, target, {"MCP_NAMESPACE": "own"}, cwd="/") as peer:
        peer.listen(1, "notes://a")
        McpApp(redis_url=redis_url, namespace="own").blocking.resourceUpdated("Bureau", "notes://a")
        assert peer.next_update() == (1, "notes://a")


def test_an_unknown_name_is_refused_with_the_known_ones():
    done = run_cli("stdio", "tests.apps.bureau", "table", input="")
    assert (done.returncode, done.stdout) == (1, "")
    assert "with bureau, not 'table'" in done.stderr


async def test_the_official_client_lists_reads_completes_and_listens():
    parameters = mcp.StdioServerParameters(
        command=sys.executable, args=[*ARGUMENTS, *BUREAU], cwd=ROOT, env=dict(os.environ)
    )
    with anyio.fail_after(60):
        async with mcp.Client(parameters) as client:
            assert client.protocol_version == "2026-07-28"
            assert [each.name for each in (await client.list_resources()).resources] == ["noisy", "owner"]
            assert (await client.read_resource("bureau://noisy")).contents[0].text == "read ''"
            assert (await client.get_prompt("memo", {"to": "lee"})).messages[0].content.text == "Write to lee."
            reference = mcp.types.PromptReference(type="ref/prompt", name="memo")
            assert (await client.complete(reference, {"name": "to", "value": ""})).completion.values == ["kim"]
            async with client.listen(resource_subscriptions=["notes://n%c3%ba"]) as events:
                await client.read_resource("bureau://touch/nú")
                assert (await anext(events)).uri == "notes://n%c3%ba"


def test_it_exits_at_the_end_of_input_though_its_output_is_backed_up(tmp_path):
    with started(tmp_path, env={"MCP_DRAIN_TIMEOUT": "0.5"}) as peer:
        peer.ask(1, "notes://x?times=1000000")
        peer.process.stdout.peek()
        peer.process.stdin.close()
        assert peer.process.wait(20) == 0
