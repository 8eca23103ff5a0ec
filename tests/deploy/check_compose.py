"""Run by deploy/check.sh. With no engine, a folder stands in for the image, and plain processes for the containers."""

import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from string import Template

import psutil
import pytest

from tests.deploy.files import DEPLOY, MANIFESTS
from tests.deploy.proxy import proxy
from tests.support.processes import free_port
from tests.support.schema import ROOT
from tests.support.waiting import wait_until
from tests.support.wire import Stream, call, fetch

SECRETS = {name: secrets.token_hex(32) for name in ("MCP_SECRET_KEY", "REDIS_PASSWORD")}


def compose_config(env):
    command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, env={"PATH": os.environ["PATH"], **env}, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_only_the_proxy_is_published_and_on_loopback(services):
    published = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())]
    assert published == [("proxy", "127.0.0.1")]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    done = compose_config(SECRETS | {missing: ""})
    assert done.returncode != 0
    assert missing in done.stderr


class Image:
    """Follows the Dockerfile, with /app and /tmp moved under `root`, and every address moved to loopback."""

    def __init__(self, root):
        self.root = root
        self.ports = {port: free_port() for port in (6379, 8000, 9100)}
        self.env = {"PATH": "/usr/bin:/bin"}
        for folder in ("tmp", "data"):
            (root / folder).mkdir()
            (root / folder).chmod(0o777)
        text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
        for instruction, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
            self._follow(instruction, self.localised(rest))

    def localised(self, text):
        text = re.sub(r"(?<![\w/])/(app|tmp)\b", rf"{self.root}/\1", text)
        text = text.replace("0.0.0.0", "127.0.0.1").replace("@redis:", "@127.0.0.1:")
        return re.sub(r"\b(6379|8000|9100)\b", lambda port: str(self.ports[int(port[0])]), text)

    def _follow(self, instruction, rest):
        match instruction:
            case "WORKDIR":
                self.workdir = Path(rest)
                self.workdir.mkdir()
            case "COPY":
                *sources, target = rest.split()
                for source in sources:
                    self._copy(source, self.workdir / target)
            case "RUN":
                # pip keeps this machine's way to its index.
                kept = {name: value for name, value in os.environ.items() if re.match("PIP_|HOME$|(?i:.*_proxy)", name)}
                subprocess.run(rest, shell=True, cwd=self.workdir, env=kept | self.env, check=True)
            case "ENV":
                self.env |= dict(Template(pair).substitute(self.env).split("=", 1) for pair in shlex.split(rest))
            case "USER":
                self.user, self.group = map(int, rest.split(":"))
            case "CMD":
                self.command = json.loads(rest)
            case _:
                assert instruction in ("FROM", "EXPOSE"), f"{instruction} is not rehearsed"

    def _copy(self, source, target):
        assert f"!{source}" in (ROOT / ".dockerignore").read_text().splitlines()
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            target.mkdir(exist_ok=True)
            shutil.copy(ROOT / source, target)

    def spawn(self, service, command):
        env = self.env | {name: self.localised(value) for name, value in service["environment"].items()}
        user = {"user": self.user, "group": self.group, "extra_groups": []} if os.geteuid() == 0 else {}
        return subprocess.Popen(command, env=env, cwd=self.workdir, **user)

    def is_healthy(self, service):
        form, *command = map(self.localised, service["healthcheck"]["test"])
        return self.spawn(service, command if form == "CMD" else ["sh", "-c", *command]).wait() == 0

    def up(self, stack, service, *options):
        assert not self.is_healthy(service)
        command = [self.localised(word) for word in service.get("command") or ()] or self.command
        process = stack.enter_context(self.spawn(service, [*command, *options]))
        stack.callback(process.terminate)
        wait_until(lambda: process.poll() is not None or self.is_healthy(service), 60)
        assert process.poll() is None
        assert psutil.Process(process.pid).uids().real != 0
        return process


@pytest.fixture
def image():
    # Not under tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        os.chmod(root, 0o755)
        yield Image(Path(root))


@pytest.mark.timeout(600)
def test_the_images_commands_install_start_turn_healthy_serve_and_stop_without_root(image, services, tmp_path):
    assert image.user != 0
    port = image.ports[8000]
    with ExitStack() as stack:
        place = ["--bind", "127.0.0.1", "--port", str(image.ports[6379]), "--dir", image.root / "data"]
        image.up(stack, services["redis"], *place)
        worker = image.up(stack, services["worker"])
        job = image.up(stack, services["job"])
        url = stack.enter_context(proxy(tmp_path, ["127.0.0.1"], port))

        [container] = MANIFESTS["Deployment", "orders-worker"]["spec"]["template"]["spec"]["containers"]
        named = {each["name"]: image.ports[each["containerPort"]] for each in container["ports"]}
        for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
            assert fetch(f"http://127.0.0.1:{named[probe['port']]}{probe['path']}").status == 200
        assert b"mcp_cluster_listeners" in fetch(f"http://127.0.0.1:{named['metrics']}/metrics").body

        with Stream(url, "orders://board") as stream:
            assert stream.next_uri() == "orders://board"
            assert json.loads(call(url, "resources/read", {"uri": "orders://board"}).result["contents"][0]["text"])
            job.terminate()
            worker.terminate()
            assert stream.end_reason() == "shutdown"
        assert (job.wait(20), worker.wait(20)) == (0, 0)
