"""Lending a `TestCase`'s connection to the threads of its runs.

A test's rows are in a transaction that is never committed, so only its own connection sees them.
Django's wrapper of that connection cannot be shared, because it has one stack of savepoints. So
each thread gets a copy of the wrapper, over the same connection of the driver. One lock is held for
each statement, and from a copy's savepoint to its release.

Nothing here acts outside tests. It relies on `Atomic._from_testcase`, which is private to Django.
"""

import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cache
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.core import mail
from django.db import OperationalError, connections, transaction

_PATIENCE_SECONDS = 30.0
_LOCKED_TABLE_SECONDS = 5.0

_lock = threading.RLock()
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_wrappers_lock = threading.Lock()
_copies = itertools.count(1)


def under_test() -> bool:
    """Whether tests are running. Django's runner and pytest-django both create `mail.outbox`."""
    return hasattr(mail, "outbox")


def in_transaction(wrapper: Any) -> bool:
    """Whether the program has begun a transaction. One that a `TestCase` began does not count."""
    if wrapper.in_atomic_block:
        return not all(block._from_testcase for block in wrapper.atomic_blocks)
    return wrapper.connection is not None and not wrapper.autocommit


def has_outlived_test(wrapper: Any) -> bool:
    """Whether `wrapper` is a copy whose test has ended.

    A copy that has a savepoint holds the lock, so its test cannot have rolled back yet.
    """
    is_free = isinstance(wrapper, _Copy) and not wrapper.held
    return is_free and wrapper.block not in wrapper.lender.atomic_blocks


def is_worth_logging(record: object) -> bool:
    """A logging filter that drops what a worker logs after its test has ended."""
    return not (under_test() and any(map(has_outlived_test, connections.all(True))))


def note_connection(connection: Any, **kwargs: Any) -> None:
    """Remember each new connection, since a thread cannot look up another thread's."""
    with _wrappers_lock:
        _wrappers.add(connection)
    in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
    if in_memory and _wait_for_table not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _wait_for_table)


@contextmanager
def installed(wrapper: Any) -> Iterator[None]:
    """Within the block, this thread's ORM uses `wrapper` for its alias."""
    before = connections[wrapper.alias]
    connections[wrapper.alias] = wrapper
    try:
        yield
    finally:
        connections[wrapper.alias] = before


def lender(alias: str) -> Any:
    """The wrapper of the test that this thread works for, or `None` if there is no such test."""
    if not under_test():
        return None
    if isinstance(own := connections[alias], _Copy):
        return own.lender
    return next((each for each in _lenders() if each.alias == alias), None)


@contextmanager
def borrow(test: Any) -> Iterator[None]:
    """Within the block, this thread's ORM works in the transaction of the wrapper `test`."""
    if isinstance(connections[test.alias], _Copy):
        yield
        return
    copy = _copy(test)
    try:
        with installed(copy):
            yield
    finally:
        if not has_outlived_test(copy):  # For `captureOnCommitCallbacks`.
            savepoints = set(test.savepoint_ids)
            test.run_on_commit += [(savepoints, *rest) for _, *rest in copy.run_on_commit]


@contextmanager
def in_test(alias: str) -> Iterator[bool]:
    """Yield whether a `TestCase` is running. If so, the block is a savepoint in its transaction."""
    with ExitStack() as stack:
        if lender(alias):
            _acquire()  # The test cannot end between here and the savepoint.
            stack.callback(_lock.release)
            if test := lender(alias):
                stack.enter_context(borrow(test))
                stack.enter_context(transaction.atomic(alias))
                yield True
                return
    yield False


def borrow_all() -> Callable[[], ExitStack]:
    """Return a function that lends the current test's connections to the thread that calls it."""
    tests = [test for alias in connections if (test := lender(alias))] if under_test() else []

    def enter() -> ExitStack:
        stack = ExitStack()
        for test in tests:
            stack.enter_context(borrow(test))
        return stack

    return enter


@asynccontextmanager
async def borrow_in_async() -> AsyncIterator[None]:
    """Within the block, the async ORM has a thread of its own, with the test's connections."""
    if not (under_test() and _lenders()):
        yield
        return
    async with ThreadSensitiveContext():
        borrowed = await sync_to_async(borrow_all())()
        try:
            yield
        finally:
            await sync_to_async(borrowed.close)()


def _lenders() -> list[Any]:
    with _wrappers_lock:
        wrappers = list(_wrappers)
    return [each for each in wrappers if any(b._from_testcase for b in each.atomic_blocks[:1])]


class _Copy:
    """Mixed into the class of a wrapper that is a copy of `lender`."""

    lender: Any
    #: The test's transaction. Once it has ended, the copy refuses every statement.
    block: Any
    held: set[str]

    def close(self) -> None:
        """Do nothing, since the connection belongs to the test."""

    def ensure_connection(self) -> None:
        if has_outlived_test(self):
            raise OperationalError("The test that started this thread has ended.")

    def savepoint(self) -> str:
        _acquire()
        try:
            name: str = super().savepoint()  # type: ignore[misc]
        except BaseException:
            _lock.release()
            raise
        self.held.add(name)
        return name

    def savepoint_commit(self, name: str) -> None:
        try:
            super().savepoint_commit(name)  # type: ignore[misc]
        finally:
            self._let_go(name)

    def savepoint_rollback(self, name: str) -> None:
        """Roll back. If that works, `atomic` calls `savepoint_commit`, which releases the lock."""
        try:
            super().savepoint_rollback(name)  # type: ignore[misc]
        except BaseException:
            self._let_go(name)
            raise

    def _let_go(self, name: str) -> None:
        if name in self.held:
            self.held.remove(name)
            _lock.release()


@cache
def _class_of_copies(kind: type) -> type:
    return type(kind.__name__, (_Copy, kind), {})


def _copy(test: Any) -> Any:
    if _in_turn not in test.execute_wrappers:
        test.execute_wrappers.insert(0, _in_turn)
        test.rollback, test._close = _locked(test.rollback), _locked(test._close)
    copy: Any = object.__new__(_class_of_copies(type(test)))  # type: ignore[arg-type]
    vars(copy).update(vars(test))
    for bound_to_test in ("wrap_database_errors", "rollback", "_close"):
        vars(copy).pop(bound_to_test, None)
    blocks = [block for block in test.atomic_blocks if block._from_testcase]
    copy.lender, copy.block, copy.held = test, blocks[-1] if blocks else None, set()
    copy.atomic_blocks, copy.savepoint_ids, copy.run_on_commit = blocks[-1:], [], []
    copy.in_atomic_block, copy.needs_rollback = True, False
    copy.savepoint_state = next(_copies) * 10**6  # Savepoints are named by counting from this.
    copy.execute_wrappers, copy.ops = [_in_turn], type(test.ops)(copy)
    copy._thread_ident = threading.get_ident()
    if copy._thread_ident != test._thread_ident:  # `assertNumQueries` must not count a heartbeat.
        copy.queries_log = deque(maxlen=test.queries_limit)
    return copy


def _acquire() -> None:
    if not _lock.acquire(timeout=_PATIENCE_SECONDS):
        raise OperationalError(
            "Another thread has the test's connection inside atomic(), and may be waiting for "
            "this one. Use TransactionTestCase for this test."
        )


def _locked(function: Callable[[], object]) -> Callable[[], None]:
    def call() -> None:
        with _lock:
            function()

    return call


def _in_turn(execute: Any, sql: str, params: Any, many: bool, context: Any) -> Any:
    """Run a statement while no other thread uses the connection."""
    wrapper, cursor = context["connection"], context["cursor"]
    _acquire()
    try:
        if isinstance(wrapper, _Copy):
            wrapper.ensure_connection()
        result = execute(sql, params, many, context)
        if wrapper.vendor == "sqlite":  # Unread rows would make another thread's savepoint fail.
            cursor.cursor = _Fetched(cursor.cursor)
        elif wrapper.vendor == "mysql":  # mysqlclient uses the connection when a cursor closes.
            cursor.close = _locked(cursor.cursor.close)
        return result
    finally:
        _lock.release()


class _Fetched:
    """A cursor of SQLite's whose rows have all been read."""

    def __init__(self, cursor: Any) -> None:
        self._cursor: Any = cursor._cursor if isinstance(cursor, _Fetched) else cursor
        self._rows: Iterator[Any] = iter(self._cursor.fetchall())

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(itertools.islice(self._rows, size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)


def _wait_for_table(execute: Any, sql: str, params: Any, many: bool, context: Any) -> Any:
    """Retry a statement while a table is locked. In-memory SQLite has no time-out for that."""
    deadline = time.monotonic() + _LOCKED_TABLE_SECONDS
    while True:
        try:
            return execute(sql, params, many, context)
        except OperationalError as error:
            if "table is locked" not in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.001)
