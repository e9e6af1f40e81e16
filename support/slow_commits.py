"""Races with a commit that is slow to end, for each store whose database locks single rows."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from agents_sync import Usage
from agents_sync.store import Cap, Claim, Reservation, UsageRow, Write
from support.stored import tap
from support.waiting import PATIENCE, wait_until

#: Queries that give a row while a first check waits for a commit.
POSTGRES_WAITS = (
    "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)
MARIADB_WAITS = (
    "SELECT 1 FROM information_schema.processlist "
    "WHERE db = database() AND id != connection_id() AND right(info, 10) = 'SHARE MODE'"
)


@contextmanager
def slow_commit(store, claim, write):
    """A block during which the commit has made all of its statements, and has not ended."""
    has_written, may_end = threading.Event(), threading.Event()
    tap(store, "_record", after=lambda: (has_written.set(), may_end.wait(PATIENCE)))
    with ThreadPoolExecutor(2) as pool:
        committing = pool.submit(store.commit, claim, write)
        try:
            assert has_written.wait(PATIENCE)
            yield pool
        finally:
            may_end.set()
        committing.result()


def a_first_check_counts_a_call_that_is_being_committed(store, waits):
    def spent(tenant_id):
        check = Reservation("check", tenant_id, None, 600)
        return store.reserve(check, [Cap("cost", 0, "month")])[0].spent

    # The second conversation has moved to its tenant since it was claimed.
    for tenant_id, claimed_as in (("a", "a"), ("b", None)):
        claim = store.claim(tenant_id, claimed_as, 600, create=True)
        store.update_thread(claim.thread.incarnation, owner=(tenant_id, None))
        call = UsageRow(tenant_id=tenant_id, model="m", usage=Usage(1), cost=1, call_id=tenant_id)
        with slow_commit(store, claim, Write(usage=[call])) as pool:
            check = pool.submit(spent, tenant_id)
            wait_until(lambda: check.done() or store._read(lambda db: db.run(waits)))  # noqa: B023
        assert check.result() == spent(tenant_id) == 1


def it_delays_no_other_renewal(store):
    slow, other = (store.claim(name, None, 600, create=True) for name in ("slow", "other"))
    settled, held = (Reservation(id, None, None, 600, running=1) for id in ("settled", "held"))
    assert store.reserve(settled, []) == store.reserve(held, []) == []
    ended = Claim(thread=other.thread, lease=-1)  # Renewing with a negative lease ends it.
    with slow_commit(store, slow, Write(settles=[settled])) as pool:
        renewing = pool.submit(store.standing, [slow, ended], renew=True)
        assert renewing.result(PATIENCE / 2) == ["busy", "held"]
        pool.submit(store.renew, [settled, held._replace(lease=-1)]).result(PATIENCE / 2)
    assert store.standing([slow, other], renew=True) == ["held", "lost"]
    assert store.reserve(held, [Cap("running", 1)]) == []
