from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis

from mcp_cluster.testing import LocalCluster
from tests.hosts.session import ANSWER, Session, await_uri, record_key
from tests.support.schema import ROOT
from tests.support.waiting import wait_until
from tests.support.wire import Reply

BUDGET = 50_000


@pytest.fixture(scope="module")
def cluster(redis_url):
    env = {
        "MCP_SESSION_BYTES_PER_CALLER": str(BUDGET),
        "MCP_MAX_BODY_BYTES": "20000",
        "MCP_MAX_LISTENERS_PER_SUBJECT": "1",
        "MCP_RATE_LIMIT": "100000",
    }
    with LocalCluster("tests.apps.desk", 1, redis_url=redis_url, env=env, cwd=ROOT) as cluster:
        cluster.addWorker(env={"MCP_SESSION_TTL": "4", "MCP_REQUEST_STATE_TTL": "0.3"})
        yield cluster


@pytest.fixture
def redis(redis_url):
    with Redis.from_url(redis_url) as redis:
        yield redis


def records(cluster, redis):
    return set(redis.keys(record_key("*", cluster.env["MCP_NAMESPACE"])))


def test_one_callers_sessions_fill_only_its_allowance(cluster, redis):
    url, before = cluster.urls[0], records(cluster, redis)
    greedy = Session(user="greedy")
    replies = [greedy.initialize(url, {}) for _ in range(200)]
    assert replies[-1].status == 429
    assert f"MCP_SESSION_BYTES_PER_CALLER={BUDGET}" in replies[-1].error["message"]
    made = records(cluster, redis) - before
    assert BUDGET / 2 < sum(map(redis.memory_usage, made)) <= BUDGET
    assert all(redis.ttl(key) > 0 for key in made)
    assert Session(url, user="modest").status(url) == 200


def test_long_uris_are_limited_for_a_session_and_for_a_caller_whose_sessions_keep_working(cluster):
    url = cluster.urls[0]
    sessions = [Session(url, user="wordy") for _ in range(4)]
    outcomes = [
        [session.call(url, "resources/subscribe", uri=f"notes://{letter * 8000}").messages[0] for letter in "abc"]
        for session in sessions
    ]
    codes = [[each.get("error", {}).get("code") for each in row] for row in outcomes]
    assert codes == [[None, None, -32602]] * 3 + [[429] * 3]
    assert "MCP_MAX_BODY_BYTES" in outcomes[0][2]["error"]["message"]
    with sessions[0].stream(url) as stream:
        await_uri(stream, f"notes://{'a' * 8000}")


def test_answers_fill_only_the_callers_allowance(cluster):
    url = cluster.urls[0]
    session = Session(url, user="chatty")
    with session.begin(url, "tools/call", name="greet") as events:
        id = events.next()["id"]
        session.post(url, id=id, result=ANSWER)
        assert "result" in events.next()
    statuses = [session.post(url, id=id, result={"padding": "x" * 19_000}).status for _ in range(4)]
    assert (statuses[0], statuses[-1]) == (202, 429)


def test_a_sessions_stream_counts_against_the_callers_listeners(cluster):
    url = cluster.urls[0]
    with Session(url, user="keen").stream(url):
        refused = Reply.of(Session(url, user="keen").get(url))
    assert (refused.status, "MCP_MAX_LISTENERS_PER_SUBJECT" in refused.error["message"]) == (429, True)


def test_an_idle_session_expires_while_a_used_one_and_a_streaming_one_do_not(cluster, redis):
    url = cluster.urls[1]
    used, streaming, deleted = (Session(url, user="sleepy") for _ in range(3))
    assert deleted.delete(url).status == 200
    with streaming.stream(url):
        streaming.subscribe(url, "notes://1")
        before = records(cluster, redis)
        idle = Session(url, user="sleepy")
        [key] = records(cluster, redis) - before

        def has_expired():
            assert (used.status(url), deleted.status(url)) == (200, 404)
            return not redis.exists(key)

        wait_until(has_expired)
        assert [session.status(url) for session in (idle, deleted, used)] == [404, 404, 200]
    with streaming.stream(url) as stream:
        await_uri(stream, "notes://1")


def test_a_question_that_is_not_answered_in_time_ends_its_request(cluster):
    url = cluster.urls[1]
    question, failure = Session(url).call(url, "tools/call", name="greet").messages
    assert question["method"] == "elicitation/create"
    assert "MCP_REQUEST_STATE_TTL=0.3" in failure["error"]["message"]


def test_a_stream_that_is_refused_at_the_last_step_leaves_its_session_usable(cluster):
    url = cluster.urls[0]
    sessions = [Session(url, user="twin") for _ in range(4)]
    with ThreadPoolExecutor() as pool:  # All pass the first check for room, and only one the last.
        responses = list(pool.map(lambda session: session.get(url), sessions))
    assert sorted(response.status for response in responses) == [200, 429, 429, 429]
    for session, response in zip(sessions, responses, strict=True):
        session.subscribe(url, "notes://1")
        response.close()
        response.connection.close()
