"""What real libraries give a tool, and what the model then reads."""

import collections
import contextlib
import datetime
import enum
import itertools
import json
import sqlite3
import threading
import types
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from pydantic import BaseModel, Field, SecretStr

from agents_sync import Agent, DeadlineExceededError, OutputError, tool
from agents_sync.agent.tools.results import Materializer, NoJsonForm, result_data
from agents_sync.codec import jsonable
from agents_sync.model import CancelToken
from agents_sync.testing import ScriptedModel, call
from support.web import set_up_django


def read(value):
    return json.loads(
        json.dumps(result_data(Materializer(CancelToken()).of(value)), allow_nan=False)
    )


class Size(enum.Enum):
    BIG = 1


@dataclass
class Box:
    item: Any


class Account(BaseModel):
    extra: Any = Field(alias="Extra")
    key: SecretStr = SecretStr("hidden")


class DocumentId:
    def __str__(self):
        return "doc-7"


@pytest.mark.parametrize(
    "value",
    [
        {1: 1, None: 2, False: 3, 1.5: 4, (1, "a"): 5, datetime.date(2020, 1, 2): 6},
        {Size.BIG: Size.BIG},
        [float("nan"), float("-inf"), 1e300, 2**70, Decimal("1.10"), b"text", {1}, ()],
        [uuid.UUID(int=1), Path("/a"), datetime.timedelta(1), SecretStr("hidden")],
        collections.namedtuple("Point", "x y")(1, 2),
        collections.Counter("aab"),
        Box(Account(Extra=Box(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_pydantic_can_write_is_written_as_it_would(value):
    assert json.dumps(result_data(value)) == json.dumps(jsonable(value))


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({"total": np.int64(17), np.int64(3): np.bool_(True)}, {"total": 17, "3": True}),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (np.array([0.5, np.nan], "float32"), [0.5, "NaN"]),
        (np.array(["2020-01-02"], "datetime64[ns]"), ["2020-01-02T00:00:00.000000000"]),
        ([np.str_("a"), np.float64(1.5), np.datetime64("2020-01-02")], ["a", 1.5, "2020-01-02"]),
        (pd.Series([1, 2]), [1, 2]),
        (pd.Series(["a", "b", "a"]).value_counts(), {"a": 2, "b": 1}),
        (pd.Series([1, 2], index=["a", "a"]), [["a", 1], ["a", 2]]),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series(pd.to_datetime(["2020-01-02", None])), ["2020-01-02T00:00:00", None]),
        ([pd.Index(["a"]), pd.Categorical(["b"]), pd.Period("2020-01")], [["a"], ["b"], "2020-01"]),
        (pd.DataFrame({"n": [1, 2], "x": [0.5, 1.5]})[1:], [{"n": 2, "x": 1.5}]),
        (pd.DataFrame({"k": ["a", "a"], "n": [1, 2]}).groupby("k").sum(), [{"k": "a", "n": 3}]),
        (
            pd.DataFrame({"k": [7], "n": [1]}).groupby("k").agg(["min", "max"]),
            [{"k": 7, "n,min": 1, "n,max": 1}],
        ),
        (pd.DataFrame([[1, 2]], columns=["n", "n"]), [[["n", 1], ["n", 2]]]),
        (pd.DataFrame(), []),
        ({"logo": b"\x89PNG\xff"}, {"logo": "<5 bytes of binary data>"}),
        ([memoryview(b"\0\1"), bytearray("é".encode())], ["<2 bytes of binary data>", "é"]),
        (Box(np.int8(1)), {"item": 1}),
        (
            Account(Extra=[np.int8(1), b"\xff\xfe"]),
            {"Extra": [1, "<2 bytes of binary data>"], "key": "**********"},
        ),
        ([DocumentId(), collections.UserString("ab")], ["doc-7", "ab"]),
        (types.MappingProxyType({"a": range(2)}), {"a": [0, 1]}),
        ([{"a": 1}.values(), collections.deque([2])], [[1], [2]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_of_other_libraries(value, data):
    assert read(value) == data


def test_an_iterator_is_read_once_and_whole():
    assert read({"a": iter([1, 2]), "b": np.int8(3)}) == {"a": [1, 2], "b": 3}


def test_a_drivers_rows_keep_their_column_names():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    assert read(connection.execute("select 1 as id, 'Owls' as title")) == [
        {"id": 1, "title": "Owls"}
    ]
    assert read(connection.execute("select 1 as id, 2 as id").fetchone()) == [["id", 1], ["id", 2]]
    connection.close()


def test_sqlalchemy_results():
    from sqlalchemy.orm import Session

    engine = sqlalchemy.create_engine("sqlite://")
    column = sqlalchemy.literal("Owls").label("title")
    with Session(engine) as session:
        for shape in (lambda r: r, lambda r: r.all(), lambda r: r.mappings()):
            assert read(shape(session.execute(sqlalchemy.select(column)))) == [{"title": "Owls"}]
        assert read(session.scalars(sqlalchemy.select(column))) == ["Owls"]
        assert read(session.query(column)) == [{"title": "Owls"}]
    engine.dispose()


def test_django_querysets_and_lazy_values():
    set_up_django()
    from django.db import connection, models
    from django.test.utils import CaptureQueriesContext
    from django.utils.functional import SimpleLazyObject
    from django.utils.safestring import mark_safe
    from django.utils.translation import gettext_lazy

    class Book(models.Model):
        title = models.TextField()

        class Meta:
            app_label = "results"

    class Titled(Book):
        class Meta:
            app_label, proxy = "results", True

        def __str__(self):
            return mark_safe(self.title)

    with connection.schema_editor() as editor:
        editor.create_model(Book)
    Book.objects.create(title="Owls")
    assert read(Book.objects.values("title")) == [{"title": "Owls"}]
    assert read(Book.objects.values_list("title", flat=True)) == ["Owls"]
    assert read([Titled.objects.all(), SimpleLazyObject(Titled.objects.get)]) == [["Owls"], "Owls"]
    assert read({gettext_lazy("State"): gettext_lazy("Shipped")}) == {"State": "Shipped"}
    with pytest.raises(NoJsonForm, match=r"result\[0\], of type Book, .*\.values\(\)"):
        read(Book.objects.all())
    with CaptureQueriesContext(connection) as queries:
        read(Book.objects.values("title"))
    assert queries[0]["sql"].endswith("LIMIT 10001")
    assert read(Book.objects.values("title")[:0]) == []
    with connection.schema_editor() as editor:
        editor.delete_model(Book)
    with pytest.raises(NoJsonForm, match="QuerySet.*raised OperationalError"):
        read(Book.objects.values())
    connection.close()


class Echo:
    def __str__(self):
        return repr(self)


@pytest.mark.parametrize(
    "value", [object(), threading.Lock(), Echo(), len, Box], ids=lambda v: type(v).__name__
)
def test_a_default_repr_is_never_sent_and_the_error_names_the_path(value):
    with pytest.raises(NoJsonForm) as caught:
        result_data({"rows": [1, Box(value)]})
    kind = type(value).__name__
    assert str(caught.value) == f"result['rows'][1]['item'], of type {kind}, has no JSON form"


def test_a_value_that_contains_itself_is_refused():
    loop = {}
    loop["again"] = [loop]
    with pytest.raises(NoJsonForm, match="contains itself"):
        result_data(loop)


@pytest.mark.parametrize("handler", [None, lambda error, call: 1 / 0], ids=["none", "raises"])
@pytest.mark.parametrize("again", ["recover", "repeat"])
def test_a_tool_whose_result_has_no_form_never_runs_again(runtime, handler, again):
    shipped = []

    def ship(n: int) -> dict:
        shipped.append(n)
        return {"handle": object() if n == 1 else n}

    model = ScriptedModel([call("ship", n=1), call("ship", n=2)], "Done.")
    agent = Agent("a", model=model, tools=[ship], on_error=handler, runtime=runtime)
    turn = {"thread_id": "t", "request_id": "r"}
    with pytest.raises(ZeroDivisionError if handler else OutputError):
        agent.invoke("Go.", **turn)
    assert shipped == [1]
    assert (agent.recover("t") if again == "recover" else agent.invoke("Go.", **turn)) == "Done."
    assert shipped == [1, 2]
    told = model.requests[1].messages[-2].tool_results[0]
    assert told.is_error
    assert told.content.startswith("The tool ran, but what it returned cannot be shown: result['h")


def test_a_result_with_no_form_goes_to_the_handler():
    model = ScriptedModel(call("get"), "Done.")
    get = tool(lambda: [object()], name="get", on_error=lambda error, call: str(error))
    Agent("a", model=model, tools=[get]).invoke("Go.")
    assert "result[0], of type object" in model.requests[1].messages[-1].tool_results[0].content


def told_of(function, **options):
    model = ScriptedModel(call("get"), "Done.")
    Agent("a", model=model, tools=[tool(function, name="get", **options)]).invoke("Go.")
    return model.requests[1].messages[-1].tool_results[0]


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize(
    ("endless", "limit"),
    [
        (lambda: itertools.count(), "10,000 items"),
        (lambda: {"rows": Box(itertools.count())}, "10,000 items"),
        (lambda: (iter(range(200)) for _ in range(200)), "10,000 items"),
        (lambda: types.MappingProxyType({"rows": itertools.count()}), "10,000 items"),
        (lambda: itertools.repeat({"page": "x" * 1_000_000}), "10,000,000 characters"),
    ],
)
def test_a_lazy_result_is_read_up_to_a_limit(endless, limit, timeout):
    result = told_of(endless, timeout=timeout)
    assert result.is_error and limit in result.content and "Ask for less" in result.content


def test_the_limit_spares_a_result_that_reaches_it_and_one_that_is_not_lazy():
    assert told_of(lambda: iter(range(10_000))).data == list(range(10_000))
    assert len(told_of(lambda: list(range(20_000))).data) == 20_000


def slow_rows():
    def rows():
        while not threading.Event().wait(0.01):
            yield 1

    return rows()


def test_time_outs_end_the_reading_of_a_lazy_result():
    assert "timed out" in told_of(slow_rows, timeout=0.05).content
    agent = Agent("a", model=ScriptedModel(call("slow_rows")), tools=[slow_rows])
    with pytest.raises(DeadlineExceededError):
        agent.invoke("Go.", timeout=0.05)


def test_a_timed_tools_cursor_is_read_on_the_thread_that_made_it():
    def rows():
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            yield from connection.execute("SELECT 1")

    opened = []

    def get():
        opened.append(threading.get_ident())
        return (opened.append(threading.get_ident()) or row for row in rows())

    assert told_of(get, timeout=30).data == [[1]] and len(set(opened)) == 1
