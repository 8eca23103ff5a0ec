import json
import subprocess
import sys

import pytest

from tests.support.processes import free_port, run_cli, running
from tests.support.wire import Stream


def test_listen_prints_what_publish_sends(shop):
    command = [sys.executable, "-m", "mcp_cluster", "listen", shop.urls[0], "orders://cli", "nothing://1", "--lists"]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as listen:
        assert json.loads(listen.stdout.readline())["method"] == "notifications/subscriptions/acknowledged"
        assert b"nothing://1" in listen.stderr.readline()
        assert run_cli("publish", "Shop", "orders://cli", "--prompts-changed", env=shop.env).returncode == 0
        assert json.loads(listen.stdout.readline())["params"]["uri"] == "orders://cli"
        assert json.loads(listen.stdout.readline())["method"] == "notifications/prompts/list_changed"


def test_a_list_of_uris_is_read_as_people_save_it(shop):
    with Stream(shop.urls[0], "orders://a", "orders://né") as stream:
        done = run_cli("publish", "shop", "-", env=shop.env, input="\ufefforders://a \r\n\r\n\torders://né\r\n")
        assert done.returncode == 0
        assert [stream.next_uri(), stream.next_uri()] == ["orders://a", "orders://né"]


def test_one_bad_uri_publishes_none(shop):
    with Stream(shop.urls[0], "orders://good", "orders://end") as stream:
        done = run_cli("publish", "Shop", "orders://good", "orders://%ZZ", env=shop.env)
        assert done.returncode == 1
        assert "%ZZ" in done.stderr
        shop.mcp.blocking.resourceUpdated("Shop", "orders://end")
        assert stream.uris_before("orders://end") == []


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["Shop", "a://1"], "MCP_REDIS_URL is not set"), (["Shop"], "Give a URI")]
)
def test_a_publish_that_cannot_go_says_why(arguments, cause):
    done = run_cli("publish", *arguments)
    assert done.returncode != 0
    assert cause in done.stderr


def test_a_listen_that_could_hear_nothing_fails(shop):
    for arguments, cause in [
        ([shop.urls[0], "nothing://1"], "nothing to hear"),
        ([f"{shop.workers[0].origin}/wrong"], "HTTP 404"),
        ([f"http://127.0.0.1:{free_port()}/mcp"], "refused"),
    ]:
        done = run_cli("listen", *arguments)
        assert done.returncode == 1
        assert cause in done.stderr
