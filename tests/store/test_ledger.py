"""What the contract cannot try on every store: the clock moving on, and the cost of a check."""

import time
from datetime import UTC, date, datetime

import pytest

from agents_sync import Usage
from agents_sync.store import Cap, Reservation, SqliteStore, UsageQuery, UsageRow, open_store

CALL = UsageRow(tenant_id="a", user_id="ann", model="m", usage=Usage(1, 2), cost=1)
CAPS = [Cap("cost", 0, per) for per in ("hour", "day", "month")]
CHECK = Reservation("r", "a", "ann", 600)


def moment(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("url", ["memory://", "sqlite:///{}/runs.db"])
def test_each_total_begins_again_with_its_period(url, tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    with open_store(url.format(tmp_path)) as store:
        for parts, spent, resets in [
            ((2028, 2, 28, 22, 59), [1, 1, 1], [(2, 28, 23), (2, 29), (3, 1)]),
            ((2028, 2, 28, 23), [1, 2, 2], [(2, 29), (2, 29), (3, 1)]),
            ((2028, 2, 29, 23, 59), [1, 1, 3], [(3, 1)] * 3),
            ((2028, 3, 1), [1, 1, 1], [(3, 1, 1), (3, 2), (4, 1)]),
            ((2028, 3, 1, 0, 30), [2, 2, 2], [(3, 1, 1), (3, 2), (4, 1)]),
        ]:
            now[0] = moment(*parts)
            store.record_usage([CALL])
            excesses = store.reserve(CHECK, CAPS)
            assert [each.spent for each in excesses] == spent
            assert [each.resets_at for each in excesses] == [moment(2028, *r) for r in resets]
        days = {row.day: row.cost for row in store.usage(UsageQuery("a", by=["day"]))}
        assert days == {date(2028, 2, 28): 2, date(2028, 2, 29): 1, date(2028, 3, 1): 2}


def test_a_check_does_the_same_work_after_any_number_of_calls(tmp_path):
    caps = [Cap("cost", 1e9, "month"), Cap("tokens", 1e9, "month", "user"), Cap("running", 9)]
    with SqliteStore(tmp_path / "runs.db") as store:

        def steps_of_a_check():
            steps, raw = [], store._main.connection._raw
            raw.set_progress_handler(lambda: steps.append(1), 1)
            assert store.reserve(CHECK, caps) == []
            raw.set_progress_handler(None, 1)
            return len(steps)

        for _ in range(2):
            store.reserve(CHECK, caps)
        few = steps_of_a_check()
        store.record_usage([CALL] * 2000)
        assert 0 < steps_of_a_check() < 1.2 * few
