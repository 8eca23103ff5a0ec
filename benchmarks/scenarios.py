"""What is measured, and the goal for each figure. Lower is better in every row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmarks import events, requests
from benchmarks.contenders import PEERS
from benchmarks.servers.shape import Shape

OURS = ("ours",)
MCP = (*OURS, *PEERS)
WITH_BARE = (*MCP, "bare")
EVERYONE = (*MCP, "nchan", "bare")
PYTHON_PEERS = ("python", "fastmcp")
FLAT = 1.25  # the most that a cost may rise over a tenfold growth


@dataclass(frozen=True)
class Faster:
    """This many times better than the best peer."""

    times: float
    kernel_bound: bool = False  # whether bare shows the least that is possible


@dataclass(frozen=True)
class Within:
    """At most this many times our figure in another scenario, or another contender's in this one."""

    times: float
    scenario: str = ""
    contender: str = "ours"


@dataclass(frozen=True)
class AtMost:
    limit: float


@dataclass(frozen=True)
class Row:
    label: str  # may name the scenario's sizes, as {listeners:,}
    unit: str = "µs"
    goal: Faster | Within | AtMost | None = None
    metric: str = "cost"
    comparable: bool = True  # whether the peers do the same work


@dataclass(frozen=True)
class Scenario:
    job: Callable
    rows: tuple[Row, ...]
    contenders: tuple[str, ...] = MCP
    sizes: dict = field(default_factory=dict)  # arguments of the job
    shape: Shape = field(default_factory=Shape)
    slow: tuple[str, ...] = ()  # contenders that take minutes here, and run only when named
    fresh: bool = False  # a new server each round, and no other alive beside it


def fan_out(label, goal=None, contenders=WITH_BARE, *, slow=(), shape=None, **sizes):
    return Scenario(events.fan_out, (Row(label, goal=goal),), contenders, sizes, shape or Shape(), slow)


def variant(label, times, **shape):
    """The first scenario again, under other conditions."""
    return fan_out(label, Within(times, "one-uri"), OURS, shape=Shape(**shape), listeners=5000)


def request(label, kind, goal=None, contenders=MCP, *, slow=(), listeners=0, **shape):
    # The two official SDKs do not page, so their reply is the whole list.
    row = Row(label, goal=goal, comparable=kind not in (FIRST_PAGE, LAST_PAGE))
    job = partial(requests.requests, kind=kind)
    return Scenario(job, (row,), contenders, {"listeners": listeners}, Shape(**shape), slow)


FIRST_PAGE, LAST_PAGE = partial(requests.page, 0), partial(requests.page, -1)
ONE_URI = "a frame, {listeners:,} listeners on one URI"
READ_BESIDE = "a read beside {listeners:,} idle listeners"
READ_AMONG = "a read among {resources:,} resources"
LAST_OF = "the last page of {resources:,} resources"

MAIN = {
    "one-uri": Scenario(
        events.fan_out,
        (
            Row(ONE_URI, goal=Faster(2, kernel_bound=True)),
            Row("memory of an idle listener", "KB", Faster(3), "memory"),
            Row("opening a listen", goal=Faster(2), metric="open"),
        ),
        EVERYONE,
        {"listeners": 5000, "opening": True},
        fresh=True,
    ),
    "own-uri": fan_out("an event, {listeners:,} listeners each on its own URI", Faster(4), listeners=5000, groups=0),
    "burst": fan_out(
        "a frame, in a burst of {burst} URIs to {listeners:,} listeners",
        Faster(2.5),
        listeners=1000,
        uris=20,
        burst=20,
    ),
    "read": request("resources/read", requests.doc, Faster(5), WITH_BARE),
    "prompt": request("prompts/get", requests.prompt, Faster(5)),
    "tool": request("tools/call", requests.tool, Faster(3)),
    "complete": request("completion/complete", requests.completion, Faster(3)),
    "initialize": request("a read by an initialize client", requests.doc, Faster(3), sessions=True),
    "templates": request("a read among {templates:,} templates", requests.table, Faster(15), templates=1000),
    "first-page": request(
        "the first page of {resources:,} resources (the SDKs send all)",
        FIRST_PAGE,
        Within(2, "read"),
        resources=2000,
    ),
    "last-page": request(LAST_OF, LAST_PAGE, Within(2, "read"), OURS, resources=2000),
}

ALSO = {
    "hook-sync": variant("a frame, with a def authorize and {listeners:,} users", 2, hook="sync"),
    "hook-async": variant("a frame, with an async authorize and {listeners:,} users", 2, hook="async"),
    "asgi": variant("a frame, under plain uvicorn", 1.4, transport="asgi"),
    "publish": Scenario(
        events.single_publish,
        (Row("a blocking publish, elapsed (bare is redis-py's PUBLISH)", goal=Within(1.5, contender="bare")),),
        ("ours", "bare"),
    ),
    "batch": Scenario(
        events.batch_publish,
        (Row("a batch of {batch:,} URIs, until the last is heard", "ms", AtMost(1000)),),
        WITH_BARE,
        {"batch": 100_000},
    ),
    "unwanted": Scenario(
        events.unwanted,
        (Row("an event that none of {listeners:,} listeners wants, waking an idle worker", goal=AtMost(5)),),
        WITH_BARE,
        {"listeners": 1000},
        slow=PYTHON_PEERS,
    ),
    "unwanted-busy": Scenario(
        events.unwanted,
        (Row("an event that none of {listeners:,} listeners wants, read from a backlog", goal=AtMost(5)),),
        WITH_BARE,
        {"listeners": 1000, "backlog": True},
        slow=PYTHON_PEERS,
    ),
    "shell": Scenario(
        events.shell_publish,
        (Row("mcp-cluster publish, start to exit (bare is a redis-py one-liner)", "ms"),),
        ("ours", "bare"),
    ),
    "frames-1500": fan_out(ONE_URI, None, EVERYONE, slow=PYTHON_PEERS, listeners=1500),
    "frames-15000": fan_out(ONE_URI, Within(FLAT, "frames-1500"), EVERYONE, slow=PYTHON_PEERS, listeners=15_000),
    "beside-1500": request(READ_BESIDE, requests.doc, slow=PEERS, listeners=1500),
    "beside-15000": request(READ_BESIDE, requests.doc, Within(FLAT, "beside-1500"), slow=PEERS, listeners=15_000),
    "among-1000": request(READ_AMONG, requests.doc, slow=PEERS, resources=1000),
    "among-10000": request(READ_AMONG, requests.doc, Within(FLAT, "among-1000"), slow=PEERS, resources=10_000),
    "page-1000": request(LAST_OF, LAST_PAGE, None, OURS, resources=1000),
    "page-10000": request(LAST_OF, LAST_PAGE, Within(FLAT, "page-1000"), OURS, resources=10_000),
    "p99": Scenario(
        events.reads_in_broadcast,
        (Row("p99 of reads during a broadcast to {listeners:,}", "ms", AtMost(25)),),
        MCP,
        {"listeners": 15_000},
        slow=PEERS,
        fresh=True,
    ),
    "cluster": Scenario(
        events.cluster,
        (
            Row("stale listeners, of {listeners:,} on {workers} workers", "", AtMost(0), "stale"),
            Row("two frames to each of them, the workers sharing one core", "ms"),
        ),
        OURS,
        {"listeners": 50_000},
        Shape(workers=4),
    ),
    "jwt": request("a read with an RS256 JWT, the same each time", requests.doc, jwt=True),
    "def": request("a read from a def handler", requests.doc, None, (*OURS, *PYTHON_PEERS), blocking=True),
    "stdio": request("a read on stdio", requests.doc, transport="stdio"),
    "blob": request("a read of a 4 MB blob", requests.blob, blob_bytes=4_000_000),
    "database": request("the last page of {rows:,} rows in SQLite", LAST_PAGE, None, OURS, resources=0, rows=20_000),
    "text": request("a read of {text_bytes:,} bytes of text", requests.doc, text_bytes=64_000),
    "item": request("a read through a template, each URI new", requests.item),
    "rooms": fan_out(
        "a frame, {listeners:,} listeners over {groups} URIs",
        slow=PYTHON_PEERS,
        listeners=2000,
        groups=100,
    ),
    "wide": fan_out(
        "a frame, {listeners:,} listeners with {uris} URIs each", slow=PYTHON_PEERS, listeners=300, uris=100
    ),
}

SCENARIOS = MAIN | ALSO
