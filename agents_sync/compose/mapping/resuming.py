"""The finished rows that `map(resume=)` keeps in the store. They need no claim and no lease.

A row's key is a digest of the job, the runnable's fixed settings, the files, the history, the
input, and how many equal inputs came before it. The job has one more record, of those settings.
"""

import hashlib
import io
import json
import pickle
import sqlite3
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from agents_sync.codec import encode, first_line
from agents_sync.codec.typed import holds_set
from agents_sync.compose.structure import Node, walk
from agents_sync.errors import ConfigurationError, InputError, StoreError
from agents_sync.events import Completed, Usage
from agents_sync.events.source import Source
from agents_sync.kernel.request import RunRequest
from agents_sync.model import Message
from agents_sync.store import Store


class SavedRows:
    """One named job of one tenant and user. Only `save` may be called from several threads."""

    def __init__(self, runnable: Node, store: Store | None, name: str, request: RunRequest) -> None:
        if store is None:
            raise ConfigurationError(
                "resume= keeps finished rows in a store. Pass runtime=Runtime('sqlite:///runs.db') "
                "to the agent, or use .with_runtime(...)."
            )
        self._store, self._runnable = store, runnable
        self._owner = {"tenant_id": request.tenant_id, "user_id": request.user}
        self._job = _digest("map", name, self._owner)
        self._settings = _settings_of(runnable)
        earlier = store.saved_result(self._job)
        self._is_begun = earlier is not None
        for what, value in json.loads(earlier or "{}").items():
            if self._settings.get(what) != value:
                raise InputError(
                    f"resume={name!r} was begun with another {what}, so its rows are not what "
                    f"{runnable.name!r} would give now. Use a new name, or undo the change."
                )
        shared = [*(request._history() or ()), Message.user("", request._attachments())]
        self._prefix = _digest(self._job, self._settings, [each.to_dict() for each in shared])

    def __enter__(self) -> None:
        # A database with no name is a temporary file, so counting takes no memory for each row.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (key TEXT PRIMARY KEY, times INT) WITHOUT ROWID")

    def __exit__(self, *exc_info: object) -> None:
        self._seen.close()

    def key(self, input: Any) -> str:
        """The key of the next row. Equal rows get different keys, since each is a turn."""
        key = _digest(self._prefix, self._exact_form(input))
        found = self._seen.execute("SELECT times FROM seen WHERE key = ?", [key]).fetchone()
        times = found[0] + 1 if found else 1
        self._seen.execute("REPLACE INTO seen VALUES (?, ?)", [key, times])
        return _digest(key, times)

    def _exact_form(self, input: Any) -> object:
        """Return data that identifies the input. Plain JSON would confuse two `SecretStr`s."""
        with suppress(StoreError):
            stored = self._runnable._input.store(input)
            if not holds_set(input):  # Its JSON would have another order in the next process.
                return stored
        try:
            return _Fingerprint.of(input)
        except Exception as error:
            raise InputError(
                f"resume= cannot tell this {type(input).__name__} from other rows. Pass plain "
                f"data, a dataclass or a pydantic model. ({first_line(error)})"
            ) from error

    def find(self, key: str) -> Completed[Any] | None:
        body = self._store.saved_result(key)
        if body is None:
            return None
        fields = json.loads(body)
        try:
            fields["output"] = self._runnable._output.restore(fields["output"])
        except ValueError:  # A validator has become stricter, so the row runs again.
            return None
        fields["usage"] = fields["usage"] and Usage(**fields["usage"])
        fields["sources"] = tuple([Source(**each) for each in fields["sources"]])
        return Completed(**fields)

    def save(self, key: str, outcome: Completed[Any]) -> None:
        # A job that has finished no row, as with a mistyped model, does not use its name up.
        if not self._is_begun:
            self._store.save_result(self._job, encode(self._settings), **self._owner)
            self._is_begun = True
        names = ("agent_id", "run_id", "usage", "finish_reason")
        fields = {name: getattr(outcome, name) for name in names}
        fields["output"] = self._runnable._output.store(outcome.output)
        fields["sources"] = [asdict(each) for each in outcome.sources]
        self._store.save_result(key, encode(fields), **self._owner)


class _Fingerprint(pickle.Pickler):
    """A pickle that is the same in every process. It is never loaded."""

    @classmethod
    def of(cls, value: object) -> str:
        data = io.BytesIO()
        pickler = cls(data, protocol=5)
        pickler.fast = True  # Otherwise the bytes depend on which equal parts are one object.
        pickler.dump(value)
        return data.getvalue().hex()

    def persistent_id(self, value: Any) -> object:
        """A set is sorted, since its order depends on the process's hash seed."""
        return sorted(map(self.of, value)) if type(value) in (set, frozenset) else None


def _settings_of(runnable: Node) -> dict[str, str]:
    """A digest of each kind of setting that decides the answers, over all the members."""
    members = list(walk(runnable))
    return {
        "set of agents": runnable._shape(),
        "prompt": _digest([each._fixed_prompts() for each in members]),
        "model": _digest([each._fixed_model() for each in members]),
        "output type": _digest([_output_type(each) for each in members]),
    }


def _output_type(runnable: Node) -> object:
    codec = runnable._output
    if codec.form is not str:
        with suppress(ConfigurationError):
            return codec.name, codec.schema()
    return codec.name


def _digest(*parts: object) -> str:
    return hashlib.sha256(encode(parts).encode()).hexdigest()
