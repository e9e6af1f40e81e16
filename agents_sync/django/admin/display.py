"""Summaries of conversations for the admin. A whole page takes a fixed number of queries."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.contrib.admin import AdminSite
from django.contrib.admin.utils import quote
from django.contrib.auth import get_user_model
from django.db.models import Model, Q
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, reverse
from django.utils.formats import number_format
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _

from agents_sync._text import spelled_out
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.django import runtimes
from agents_sync.django.fields import moment
from agents_sync.django.models import Conversation, ModelCall
from agents_sync.django.store import ledger, threads
from agents_sync.events import Pending
from agents_sync.store import UsageRow

STATES = {
    "suspended": _("Waiting"),
    "running": _("Answering"),
    "queued": _("Queued"),
    "completed": _("Answered"),
    "failed": _("Failed"),
    "interrupted": _("Interrupted"),
    "cancelled": _("Stopped"),
    "blocked": _("Blocked"),
    "new": _("Empty"),
    "taken_over": _("Taken over"),
}
NOTHING = "–"


class Spending(NamedTuple):
    """A sum of model calls. `cost` covers only the calls that had a price."""

    cost: float | None
    tokens: int
    unpriced_calls: int

    @classmethod
    def of(cls, rows: Iterable[UsageRow]) -> "Spending":
        return cls.total(cls(row.cost, row.usage.total_tokens, row.unpriced_calls) for row in rows)

    @classmethod
    def total(cls, parts: Iterable["Spending"]) -> "Spending":
        parts = list(parts)
        costs = [part.cost for part in parts if part.cost is not None]
        tokens, unpriced = sum(p.tokens for p in parts), sum(p.unpriced_calls for p in parts)
        return cls(sum(costs) if costs else None, tokens, unpriced)

    @property
    def cost_text(self) -> str:
        if self.cost is None:
            return NOTHING
        return ("≥ " if self.unpriced_calls else "") + dollars(self.cost)

    @property
    def tokens_text(self) -> str:
        return count(self.tokens)


@dataclass
class Summary:
    """One conversation. `user` and `about` are text, or links to their own pages."""

    conversation: Conversation
    status: ThreadStatus
    url: str
    user: str
    about: str

    @property
    def badge(self) -> str:
        state = "taken_over" if self.status.taken_over_by else self.status.state
        return format_html('<span class="agents-badge {}">{}</span>', state, STATES[state])


class Item(NamedTuple):
    """An approval or a question that a conversation waits for."""

    summary: Summary
    pending: Pending
    #: Why this member of staff cannot decide it, if they cannot.
    obstacle: str

    @property
    def arguments(self) -> list[tuple[str, str]]:
        return named_values(self.pending.arguments)

    @property
    def question(self) -> str:
        return value_text(self.pending.question)

    @property
    def expires(self) -> Any:
        return self.pending.expires_at and moment(self.pending.expires_at)


def status(conversation: Conversation) -> ThreadStatus:
    return status_of(runtimes.store(), threads.record_of(conversation).row(time.time()))


def summaries(
    site: AdminSite, request: HttpRequest, conversations: Sequence[Conversation]
) -> list[Summary]:
    # Their tables may be in another database, so they are not joined.
    user_model: Any = get_user_model()
    users = [(user_model, each.serializable_value("user")) for each in conversations]
    subjects = [threads.subject_of(each.about_key) for each in conversations]
    links = _links(site, request, [*users, *filter(None, subjects)])
    return [
        Summary(
            each,
            status(each),
            reverse(f"{site.name}:agents_sync_conversation_change", args=[each.pk]),
            links.get(user) or each.user_key or "",
            links.get(subject) or each.about_key or "",
        )
        for each, user, subject in zip(conversations, users, subjects, strict=True)
    ]


def spending(conversations: Sequence[Conversation]) -> dict[str, Spending]:
    """What each conversation has spent, by its thread id.

    An id can be used again after a deletion, so calls from before the conversation began are left
    out.
    """
    own = Q(pk=None)
    for each in conversations:
        own |= Q(thread_id=each.thread_id, used_at__gte=each.created_at.timestamp())
    rows = ledger.added_up(
        ModelCall._base_manager.using(runtimes.database()).filter(own), "thread_id"
    )
    return {
        each.thread_id: Spending.of(row for row in rows if row.thread_id == each.thread_id)
        for each in conversations
    }


def user_names(site: AdminSite, request: HttpRequest, keys: Iterable[str]) -> dict[str, str]:
    model: Any = get_user_model()
    users = {key: (model, threads.primary_key(model, key)) for key in keys}
    links = _links(site, request, users.values())
    return {key: links.get(user) or key for key, user in users.items()}


def _links(
    site: AdminSite, request: HttpRequest, objects: Iterable[tuple[type[Model], Any]]
) -> dict[Any, str]:
    """Each object's name, as a link if the visitor may open its page. One query for each model."""
    keys: dict[type[Model], set[Any]] = {}
    for model, pk in objects:
        if pk is not None:
            keys.setdefault(model, set()).add(pk)
    links = {}
    for model, pks in keys.items():
        page = site.get_model_admin(model) if site.is_registered(model) else None
        may_open = page and page.has_view_or_change_permission(request)
        name = f"{site.name}:{model._meta.app_label}_{model._meta.model_name}_change"
        for pk, found in model._base_manager.in_bulk(pks).items():
            links[model, pk] = str(found)
            try:
                if may_open:
                    url = reverse(name, args=[quote(pk)])
                    links[model, pk] = format_html('<a href="{}">{}</a>', url, links[model, pk])
            except NoReverseMatch:
                pass
    return links


def named_values(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(spelled_out(name), value_text(value)) for name, value in values.items()]


def value_text(value: object) -> str:
    """A value as text, with invisible characters spelled out, since staff decide from it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "\n".join(map(spelled_out, text.replace("\r\n", "\n").split("\n")))


def printable(text: str) -> str:
    """Replace lone surrogates, which JSON can carry but a page cannot be encoded with."""
    return text.encode(errors="replace").decode()


class PrintableResponse(TemplateResponse):
    """A page that is still sent if stored text has a lone surrogate in it."""

    @property
    def rendered_content(self) -> str:
        return printable(super().rendered_content)


def dollars(amount: float) -> str:
    places = 4 if 0 < amount < 1 else 2
    return "$" + number_format(round(amount, places), places, force_grouping=True)


def count(number: float) -> str:
    return number_format(round(number), force_grouping=True)
