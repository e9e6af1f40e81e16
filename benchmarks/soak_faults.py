"""Faults of the store and of the operating system, each aimed at one run of the soak."""

import threading
from contextlib import contextmanager

from agents_sync import StoreError


class PlannedError(BaseException):
    """What a raising listener raises, and what ends a step of the lease thread."""


class StoreFaults:
    def __init__(self):
        self._countdowns = {}
        self._hung = {}
        self._check_fails = self._check_failed = False

    def subclass(self, store_class):
        """A real store that has these faults."""
        faults = self

        class Faulty(store_class):
            def commit(self, claim, write):
                faults._before_commit(claim.thread.thread_id)
                return super().commit(claim, write)

            def standing(self, claims, *, renew):
                faults._before_check([claim.thread.thread_id for claim in claims])
                return super().standing(claims, renew=renew)

        return Faulty

    @contextmanager
    def failing_commit(self, thread_id, number):
        self._countdowns[thread_id] = number
        try:
            yield
        finally:
            del self._countdowns[thread_id]

    def _before_commit(self, thread_id):
        if thread_id in self._countdowns:
            self._countdowns[thread_id] -= 1
            if self._countdowns[thread_id] == 0:
                raise StoreError("A planned failure.")

    @contextmanager
    def hung_renewal(self, thread_id):
        self._hung[thread_id] = threading.Event()
        try:
            yield
        finally:
            self._hung.pop(thread_id).set()

    def fail_a_check(self):
        """Make the next check of leases raise, unless the last one did."""
        self._check_fails = not self._check_failed

    def _before_check(self, thread_ids):
        # Only a runtime of the run's own has that one claim, so the other runs go on.
        if len(thread_ids) == 1 and (released := self._hung.get(thread_ids[0])):
            released.wait()
            raise StoreError("A planned failure.")
        self._check_failed, self._check_fails = self._check_fails, False
        if self._check_failed:
            raise PlannedError


class ThreadShortage:
    """While this is entered, `once` makes the calling thread's next `Thread.start` fail."""

    def __init__(self):
        self._local = threading.local()
        self._start = threading.Thread.start

    @property
    def error(self):
        """The last one that was raised in this thread."""
        return getattr(self._local, "error", None)

    def __enter__(self):
        def start(thread):
            if vars(self._local).pop("armed", False):
                self._local.error = RuntimeError("can't start new thread")
                raise self._local.error
            self._start(thread)

        threading.Thread.start = start
        return self

    def __exit__(self, *exc_info):
        threading.Thread.start = self._start

    @contextmanager
    def once(self):
        self._local.armed = True
        try:
            yield
        finally:
            vars(self._local).clear()
