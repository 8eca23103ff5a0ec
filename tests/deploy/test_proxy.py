import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import pytest

from mcp_cluster.protocol.client import encode_request, request_headers
from mcp_cluster.testing import LocalCluster
from tests.deploy.files import SERVICES
from tests.deploy.proxy import NGINX, can_resolve, proxy
from tests.support.processes import free_port
from tests.support.schema import ROOT
from tests.support.waiting import wait_until
from tests.support.wire import Stream, call, fetch

pytestmark = [
    pytest.mark.skipif(not NGINX, reason="nginx is not installed"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses"),
]

VALUE = "counter://value"


class Site:
    """Workers behind the proxy."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.port = free_port()
        self.workers = {}

    def start(self, host):
        options = ("--host", host, "--port", str(self.port))
        self.workers[host] = self.cluster.addWorker(*options, env={"COUNTER_HOST": host})

    def set_value(self, value):
        (self.folder / "next").symlink_to(str(value))
        os.replace(self.folder / "next", self.folder / "value")
        self.cluster.mcp.blocking.resourceUpdated("Counter", VALUE)

    def runs(self):
        return (self.folder / "runs").read_text().split()

    def ask(self, method, params):
        """Leaner than `call`, which checks each reply against the schema."""
        headers = request_headers(method, params.get("uri", params.get("name")))
        return fetch(self.url, encode_request(1, method, params), headers)

    def charge(self, name):
        return self.ask("tools/call", {"name": "charge", "arguments": {"name": name}})

    def read(self, uri):
        reply = self.ask("resources/read", {"uri": uri})
        assert reply.status == 200, reply.body
        return json.loads(reply.result["contents"][0]["text"])


@pytest.fixture(scope="module")
def site(redis_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    env = {name: SERVICES["worker"]["environment"][name] for name in ("MCP_DRAIN_DELAY", "MCP_DRAIN_TIMEOUT")}
    env |= {"COUNTER_FOLDER": str(folder), "MCP_RATE_LIMIT": "100000"}
    with LocalCluster("tests.apps.counter", 0, redis_url=redis_url, env=env, cwd=ROOT) as cluster:
        site = Site(cluster, folder)
        with ThreadPoolExecutor() as pool:
            list(pool.map(site.start, ["127.0.1.1", "127.0.1.2", "127.0.1.3"]))
        site.set_value(0)
        with proxy(folder, site.workers, site.port) as site.url:
            yield site


@contextmanager
def repeating(*steps):
    """Run each step again and again on a thread of its own. A step that raises fails the block."""
    stop = threading.Event()

    def repeat(step):
        while not stop.wait(0.01):
            step()

    with ThreadPoolExecutor(len(steps)) as pool:
        loops = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            stop.set()
            for loop in loops:
                loop.result()


class Listener:
    """Reads only after an acknowledgement or a notification, so a lost one leaves it behind."""

    LAST = -1

    def __init__(self, site):
        self.site = site
        self.value = None
        self.endings = []

    def listen(self):
        if self.value == self.LAST:
            return
        with Stream(self.site.url, VALUE) as stream:
            self.value = self.site.read(VALUE)
            while self.value != self.LAST:
                message = stream.next()
                if "result" in message:
                    self.endings.append(message["result"]["_meta"]["mcp-cluster/endReason"])
                    return
                self.value = self.site.read(VALUE)


def test_a_rolling_restart_under_load_fails_no_request_and_leaves_no_listener_stale(site):
    listeners = [Listener(site) for _ in range(9)]
    numbers, values, charged = count(), count(1), []

    def charge():
        name = f"load-{next(numbers)}"
        reply = site.charge(name)
        assert reply.status == 200, reply.body
        assert reply.result["structuredContent"] == {"name": name}
        charged.append(name)

    def change():
        value = next(values)
        site.set_value(value)
        # Nothing further is published until all have it, so no later event can cover for a lost one.
        wait_until(lambda: all(listener.value == value for listener in listeners))
        time.sleep(0.1)

    with repeating(*(listener.listen for listener in listeners)):
        try:
            wait_until(lambda: all(listener.value is not None for listener in listeners))
            with repeating(change, charge, charge, lambda: site.read(VALUE)):
                for host, worker in list(site.workers.items()):
                    worker.stop()
                    assert worker.process.returncode == 0, worker.output
                    site.start(host)
            change()
        finally:
            site.set_value(Listener.LAST)

    assert all(set(listener.endings) == {"shutdown"} for listener in listeners)
    assert len(charged) > 50
    assert next(values) > 6
    assert sorted(name for name in site.runs() if name.startswith("load-")) == sorted(charged)


def test_a_stopping_worker_answers_every_connection_that_it_lets_in(site):
    """The proxy can take a tool call elsewhere after a refusal, but not after a reset."""
    host, answered = "127.0.1.1", []

    def burst():
        with ExitStack() as stack:
            opened = []
            with suppress(ConnectionError, TimeoutError):
                for _ in range(20):
                    opened.append(stack.enter_context(socket.create_connection((host, site.port), 0.05)))
                    opened[-1].sendall(b"GET /healthz HTTP/1.1\r\nHost: worker\r\n\r\n")
            for connection in opened:
                connection.settimeout(20)
                assert connection.recv(4096).startswith(b"HTTP/1.1 200")
                answered.append(connection)

    with repeating(burst, burst, burst):
        site.workers[host].stop()
    site.start(host)
    assert answered


def test_a_tool_call_whose_worker_dies_is_not_run_again(site):
    assert site.charge("crash-tool").status == 502
    assert site.runs().count("crash-tool") == 1


def test_a_tool_call_from_an_older_client_is_not_run_again(site):
    def post(method, params, session=None):
        headers = {"Content-Type": "application/json", "Accept": "*/*", "Mcp-Session-Id": session}
        return fetch(site.url, json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), headers)

    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    session = post("initialize", hello).headers["mcp-session-id"]
    assert post("tools/call", {"name": "charge", "arguments": {"name": "crash-older"}}, session).status == 502
    assert site.runs().count("crash-older") == 1


def test_a_read_whose_worker_dies_goes_to_another(site):
    assert site.read("counter://worker/crash-read")["host"] in site.workers
    assert site.runs().count("crash-read") == 2


def test_long_uris_and_odd_header_names_pass_and_forwarding_headers_are_the_proxys_own(site):
    sent = {"Mcp-Param-Order_id.v2": "7", "X-Forwarded-For": "127.9.9.9", "X-Forwarded-Host": "other.example"}
    uri = "counter://worker/".ljust(8192, "a")
    headers = json.loads(call(site.url, "resources/read", {"uri": uri}, sent).result["contents"][0]["text"])["headers"]
    assert headers["mcp-param-order_id.v2"] == "7"
    assert headers["x-forwarded-for"] == "127.0.0.1"
    assert f"http://{headers['x-forwarded-host']}/mcp" == site.url


def test_scaled_and_replaced_workers_are_found_without_a_reload(site):
    if not can_resolve():
        pytest.skip("needs nginx 1.27.3 or later, which `make deploy-check` installs")

    def hosts_reached():
        return {site.read("counter://worker/any")["host"] for _ in range(20)}

    site.start("127.0.1.4")
    wait_until(lambda: hosts_reached() == site.workers.keys())
    with repeating(hosts_reached):
        # It still runs, so only the name server can have taken it out.
        del site.workers["127.0.1.1"]
        wait_until(lambda: hosts_reached() == site.workers.keys())
