"""The admin page of tool calls that wait for approval, with the oldest first."""

import time
from typing import Any

from django.http import HttpRequest

from agents_sync.conversations import states
from agents_sync.django.admin import display
from agents_sync.django.admin.page import Page
from agents_sync.django.store import threads
from agents_sync.store import Selection

_PAGE_SIZE = 50
#: How many conversations a page looks at. Some wait only for their users, and are passed over.
_SCANNED = 1000


class ApprovalAdmin(Page):
    template = "admin/agents_sync/approval/queue.html"

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.conversations.has_view_permission(request)

    def get_context(self, request: HttpRequest) -> dict[str, Any]:
        admin, skip = self.conversations, request.GET.get("skip", "")
        start = int(skip) if skip.isdecimal() and len(skip) < 10 else 0
        waiting = states.listed_as(Selection(all_tenants=True), "suspended")
        rows = threads.selected(admin.get_queryset(request), waiting, time.time)
        rows = rows.filter(head__contains='"approval"').order_by("updated_at", "thread_id")
        scanned, passed = list(rows[start : start + _SCANNED + 1]), 0
        page: dict[Any, list[Any]] = {}
        while passed < min(len(scanned), _SCANNED) and len(page) < _PAGE_SIZE:
            pending = display.status(conversation := scanned[passed]).pending
            if chosen := [p for p in pending if p.kind == "approval" and admin.is_for_staff(p)]:
                page[conversation] = chosen
            passed += 1
        items = [
            admin.item(request, summary, each)
            for summary in display.summaries(self.admin_site, request, list(page))
            for each in page[summary.conversation]
        ]
        return {
            "items": items,
            "start": start,
            "next": start + passed if passed < len(scanned) else None,
            "version": " ".join(item.pending.id for item in items),
        }
