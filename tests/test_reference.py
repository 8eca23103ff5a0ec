"""The examples of the two manual pages that specify this runtime, run with only their imports changed."""

import ast
import json
import re
import sys
from base64 import b64decode
from importlib import import_module

import pytest

import mcp_cluster
from mcp_cluster import Identity, McpApp, McpError
from tests.support.declaring import CheckedClient, next_uri, serving
from tests.support.schema import ROOT

PAGES = ROOT.parent / "shared" / "reference"
pytestmark = pytest.mark.skipif(not PAGES.exists(), reason="../shared/reference is not in this checkout")

# The pages are plain text, so code is told from prose by how a paragraph starts.
CODE = re.compile(r"from \S+ import |class \w+\(|async def |assert |Mcp\.web\(|\s")


def examples():
    found, in_code = [], False
    for page in sorted(PAGES.glob("*.txt")):
        for paragraph in re.split(r"\n\n+", page.read_text()):
            was_code, in_code = in_code, bool(CODE.match(paragraph))
            if in_code and was_code:
                found[-1] += f"\n\n{paragraph}"
            elif in_code:
                found.append(paragraph)
    return [re.sub(r"(?m)^from orionis\S* import", "from mcp_cluster import", each) for each in found]


def example(mark):
    [source] = [each for each in examples() if mark in each]
    return source


def run(mark, namespace=None):
    namespace = {"__name__": __name__, **(namespace or {})}
    exec(example(mark), namespace)
    return namespace


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The files that the pages tell their reader to save."""
    files = {
        "resources/guide_resource": 'name = "guide"',
        "resources/greeting_resource": "class GreetingResource",
        "servers/directory_server": "import GreetingResource",
    }
    for name, mark in files.items():
        path = tmp_path / "app" / "mcp" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(example(mark))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(mcp_cluster, "Mcp", McpApp(redis_url="memory://"))
    yield import_module("app.mcp.servers.directory_server")
    for name in [name for name in sys.modules if name.partition(".")[0] == "app"]:
        del sys.modules[name]


def test_every_example_is_found_and_runs(project):
    assert len(examples()) == 13
    for source in examples():
        ast.parse(source)
        exec(source, dict(vars(project)))


async def test_the_parameterized_resource():
    async with CheckedClient(run("class UserResource")["DirectoryServer"]) as client:
        assert json.loads(await client.text("demo://users/42")) == {"id": "42"}


async def test_the_prompt():
    async with CheckedClient(run("class ExplainPrompt")["GuideServer"]) as client:
        result = await client.getPrompt("explain", {"topic": "routing"})
        assert result["messages"] == [{"role": "user", "content": {"type": "text", "text": "Explain routing"}}]
        assert (await client.complete("explain", "topic"))["values"] == ["sessions", "routing"]


async def test_the_resources_that_stand_alone():
    marks = {
        "GuideResource": "docs://example",
        "SearchResource": "class SearchResource",
        "GreetingJsonResource": "class GreetingJsonResource",
        "BinaryResource": "class BinaryResource",
        "PrivateGuideResource": "class PrivateGuideResource",
    }
    classes = [run(mark)[name] for name, mark in marks.items()]
    async with serving(*classes) as client, serving(*classes, identity=Identity("kim")) as signed_in:
        assert await client.text("docs://example/resource") == "Resource content."
        assert await client.text("demo://search?q=routing") == "Search term: routing"
        assert await client.text("demo://search?q=a+b") == "Search term: a b"
        assert json.loads(await client.text("demo://greetings-json/Ada")) == {"name": "Ada", "greeting": "Hello, Ada!"}
        [binary] = (await client.readResource("demo://samples/binary"))["contents"]
        assert b64decode(binary["blob"]) == bytes([0, 1, 2])
        assert await signed_in.text("demo://private-guide")
        for uri in ("demo://private-guide", "demo://search", "demo://search?q=a&r=b"):
            with pytest.raises(McpError, match="not found"):
                await client.readResource(uri)


async def test_the_directory_is_registered_read_completed_and_heard(project):
    project.DirectoryServer = run("list_changed = True", vars(project))["DirectoryServer"]
    run('Mcp.web("')
    publish = run("async def publishGreetingChange")["publishGreetingChange"]
    async with CheckedClient(project.DirectoryServer, app=mcp_cluster.Mcp) as client:
        assert [(each["name"], each["uri"]) for each in await client.listResources()] == [("guide", "demo://guide")]
        assert await client.text("demo://greetings/Ada") == "Hello, Ada!"
        assert (await client.complete("demo://greetings/{name}", "name", "a"))["values"] == ["Ada", "Alan"]
        async with client.listen("demo://greetings/Ada%20L%2FK") as subscription:
            await publish("Ada L/K")
            assert await next_uri(subscription) == "demo://greetings/Ada%20L%2FK"
