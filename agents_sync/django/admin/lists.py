"""The list of conversations: its filters, its search, and the columns that need other tables."""

import time
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.contrib.auth import get_user_model
from django.db import router
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from agents_sync.conversations import states
from agents_sync.conversations.searching import is_shown_match
from agents_sync.django import runtimes
from agents_sync.django.admin import display
from agents_sync.django.models import Rating
from agents_sync.django.store import threads
from agents_sync.store import Selection
from agents_sync.store.search import words

#: A search reads conversations from the latest back, and stops once it has this many.
MAX_MATCHES = 200
_MAX_WORDS = 32
_ALL = Selection(all_tenants=True)


class StateFilter(admin.SimpleListFilter):
    title = _("state")
    parameter_name = "is"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return display.STATES.items()

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        state: Any = self.value()
        if state == "taken_over":  # In a message's text, these quotes would be escaped.
            return queryset.filter(inbox__contains='"taken_over_by":"')
        if state in states.LISTED_STATES:
            return threads.selected(queryset, states.listed_as(_ALL, state), time.time)
        return queryset


class RatingFilter(admin.SimpleListFilter):
    title = _("rating")
    parameter_name = "rated"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return [("down", _("Not helpful")), ("up", _("Helpful"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if value := {"down": -1, "up": 1}.get(self.value() or ""):
            rated = Rating._base_manager.filter(value=value).values("conversation")
            found = queryset.filter(pk__in=rated)
            return found.exclude(pk__in=_unshown(found, _ALL._replace(rating=value)))
        return queryset


def search(request: HttpRequest, queryset: QuerySet[Any], text: str) -> QuerySet[Any]:
    """Filter to conversations that contain every word of `text`.

    A conversation also matches if `text` is its id, its tenant, or its user's name or email.
    """
    if not (text := text.strip()):
        return queryset
    if len(words(text)) > _MAX_WORDS:
        messages.warning(request, gettext("Search for fewer words."))
        return queryset.none()
    model: Any = get_user_model()
    fields = {model.USERNAME_FIELD, getattr(model, "EMAIL_FIELD", model.USERNAME_FIELD)}
    fields &= {field.name for field in model._meta.fields}
    named = Q(*[(f"{name}__iexact", text) for name in fields], _connector=Q.OR)
    users = model._base_manager.using(router.db_for_read(model)).filter(named)
    keys = [text, *map(str, users.values_list("pk", flat=True)[:MAX_MATCHES])]
    by_id = Q(thread_id=text) | Q(tenant_id=text) | Q(user_key__in=keys)
    latest = queryset.filter(threads.matching(text) | by_id).order_by("-updated_at")
    if len(pks := list(latest.values_list("pk", flat=True)[:MAX_MATCHES])) == MAX_MATCHES:
        notice = gettext("Only the %(count)d latest matches are shown.")
        messages.info(request, notice % {"count": MAX_MATCHES})
    found = queryset.filter(pk__in=pks)
    return found.exclude(pk__in=_unshown(found.exclude(by_id), _ALL._replace(search=text)))


def _unshown(found: QuerySet[Any], selection: Selection) -> list[int]:
    """The keys of conversations that match only by hidden messages, as during an edit."""
    store = runtimes.store()
    doubtful = found.filter(Q(head__contains='"replaces"') | Q(head__contains='"carried"'))
    return [
        each.pk
        for each in doubtful
        if not is_shown_match(store, threads.record_of(each).row(time.time()), selection)
    ]


class ConversationList(ChangeList):
    """Gives each conversation of the page its `summary`, its `spending` and its `votes`."""

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        page: list[Any] = list(self.result_list)
        spending = display.spending(page)
        rated = Rating._base_manager.using(runtimes.database()).filter(conversation__in=page)
        rows = rated.values_list("conversation", "value").annotate(count=Count("*"))
        votes = {(pk, value): count for pk, value, count in rows}
        site = self.model_admin.admin_site
        for each, summary in zip(page, display.summaries(site, request, page), strict=True):
            each.summary, each.spending = summary, spending[each.thread_id]
            each.votes = [votes.get((each.pk, value), 0) for value in (1, -1)]
