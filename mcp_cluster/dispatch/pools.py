"""Two pools for many jobs that are nearly always quick, where a task or a thread hop each would be the main cost.

In both, one runner works through the queue, and another takes over the rest as soon as a job really has to wait.
"""

import asyncio
import contextvars
import logging
import threading
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Hashable
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any

log = logging.getLogger("mcp_cluster")

_JOBS_A_SLICE = 256

Job = Callable[[], Coroutine[Any, Any, None]]


@types.coroutine
def _resume(context: Context, job: Coroutine[Any, Any, None], awaited: Any) -> Generator[Any, Any, None]:
    """Await a coroutine that has already begun, taking each further step in its own context."""
    with suppress(StopIteration):
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = context.run(job.throw, error)
            else:
                awaited = context.run(job.send, None)


class TaskPool:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[tuple[Context, Job]] = deque()
        self._runners: set[asyncio.Task[None]] = set()
        self._free = 0
        self._waits_in_a_row = 0

    def submit(self, context: Context, job: Job) -> None:
        self._jobs.append((context, job))
        if not self._free:
            self._add_runners(1)

    def cancel(self) -> None:
        self._jobs.clear()
        for runner in self._runners:
            runner.cancel()

    def _add_runners(self, count: int) -> None:
        self._free += count
        for _ in range(count):
            runner = self._loop.create_task(self._run(), context=Context())
            self._runners.add(runner)
            runner.add_done_callback(self._runners.discard)

    async def _run(self) -> None:
        """Run jobs until one waits. From then on the task is that job's alone, and may be cancelled for it."""
        jobs = self._jobs
        budget = _JOBS_A_SLICE
        while jobs and budget:
            budget -= 1
            context, start = jobs.popleft()
            job = start()
            try:
                awaited = context.run(job.send, None)
            except StopIteration:
                continue
            except BaseException:  # A runner that died here would leave the queue without one for good.
                log.exception("A background job failed.")
                continue
            self._waits_in_a_row += 1
            self._hand_over()
            await _resume(context, job, awaited)
            return
        self._waits_in_a_row = 0
        self._hand_over()

    def _hand_over(self) -> None:
        self._free -= 1
        if self._jobs and not self._free:
            # When every job waits, one new runner for each turn of the loop would be too few.
            self._add_runners(min(len(self._jobs), self._waits_in_a_row + 1, _JOBS_A_SLICE))


Outcome = Callable[[Any, Exception | None], None]
Shares = tuple[tuple[Hashable, int], ...]
"""Those on whose behalf a job runs, each with the most threads that it may hold at once."""

SHARES: ContextVar[Shares] = ContextVar("shares", default=())


class ThreadPool:
    """Its threads are daemons, so a handler that never returns cannot keep the process alive."""

    def __init__(self, limit: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = limit
        self._jobs: SimpleQueue[tuple[Shares, Context, Callable[[], Any], Outcome] | None] = SimpleQueue()
        self._finished: deque[tuple[Outcome, Any, Exception | None]] = deque()
        self._loop_is_called = False
        self._growing = threading.Lock()
        self._threads = 0
        self._idle: list[None] = []
        self._sharing = threading.Lock()
        self._held: dict[Hashable, int] = {}
        self._in_line: dict[Hashable, deque[Callable[[], None]]] = {}

    def submit(self, context: Context, function: Callable[[], Any], on_outcome: Outcome, shares: Shares = ()) -> None:
        """`on_outcome` gets the result and the error, on the event loop."""
        self._jobs.put((shares, context, function, on_outcome))
        if not self._threads:
            self._add_thread()

    def start(self, function: Callable[[], Any], shares: Shares = ()) -> "ThreadCall":
        call = ThreadCall(self._loop, function)
        self.submit(contextvars.copy_context(), call.run, call.settle, shares or SHARES.get())
        return call

    def close(self) -> None:
        with self._growing:
            self._limit = 0
            for _ in range(self._threads):
                self._jobs.put(None)

    def _add_thread(self) -> None:
        with self._growing:
            if self._threads < self._limit:
                self._idle.append(None)
                try:
                    threading.Thread(target=self._work, name="mcp-handler", daemon=True).start()
                    self._threads += 1
                except RuntimeError:  # The system has no more, so the jobs wait for the threads that there are.
                    self._idle.pop()

    def _work(self) -> None:
        while job := self._jobs.get():
            self._idle.pop()
            if not self._idle:
                self._add_thread()  # in case this job blocks
            self._run(*job)
            del job
            self._idle.append(None)

    def _run(self, shares: Shares, context: Context, function: Callable[[], Any], on_outcome: Outcome) -> None:
        if shares:
            self._run_in_turn(*shares[0], partial(self._run, shares[1:], context, function, on_outcome))
            return
        try:
            self._finished.append((on_outcome, context.run(function), None))
        except BaseException as error:
            self._finished.append((on_outcome, None, _ordinary(error)))
        if not self._loop_is_called:
            self._loop_is_called = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._report, context=Context())

    def _run_in_turn(self, owner: Hashable, most: int, job: Callable[[], None]) -> None:
        """Past its owner's share, a job is left to one of the threads that the owner already holds."""
        with self._sharing:
            held = self._held.get(owner, 0)
            if held >= most:
                self._in_line.setdefault(owner, deque()).append(job)
                return
            self._held[owner] = held + 1
        while True:
            job()
            with self._sharing:
                if line := self._in_line.get(owner):
                    job = line.popleft()
                    continue
                self._held[owner] -= 1
                if not self._held[owner]:
                    del self._held[owner]
                    self._in_line.pop(owner, None)
                return

    def _report(self) -> None:
        self._loop_is_called = False
        for _ in range(len(self._finished)):
            on_outcome, result, error = self._finished.popleft()
            on_outcome(result, error)


def _ordinary(error: BaseException) -> Exception:
    """A future cannot carry StopIteration, and a handler's SystemExit must not end the worker."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"A function raised {type(error).__name__}.")
    wrapped.__cause__ = error
    return wrapped


class ThreadCall:
    """Cancelling `result` skips a function that has not begun. One that has cannot be stopped."""

    __slots__ = ("_function", "after", "ended", "result")

    def __init__(self, loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> None:
        self._function = function
        self.result: asyncio.Future[Any] = loop.create_future()
        self.ended = False
        self.after: Callable[[], None] | None = None

    def run(self) -> Any:
        return None if self.result.cancelled() else self._function()

    def settle(self, result: Any, error: Exception | None) -> None:
        self.ended = True
        if not self.result.done():
            self.result.set_exception(error) if error else self.result.set_result(result)
        if self.after:
            self.after()


def finish(job: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine that never waits."""
    try:
        job.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("A coroutine waited outside the event loop.")
