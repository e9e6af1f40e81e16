"""The admin of conversations: who may see and do what, one conversation's page, and its actions."""

from collections.abc import Callable, Collection
from copy import copy
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.urls import URLPattern, path, reverse
from django.utils.formats import date_format, time_format
from django.utils.html import format_html
from django.utils.http import content_disposition_header, urlencode
from django.utils.text import Truncator
from django.utils.timezone import is_aware, localtime
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from agents_sync import Answer, Pending, errors
from agents_sync.conversations import digest_of
from agents_sync.django import runtimes
from agents_sync.django.admin import display, lists, transcript
from agents_sync.django.admin.case import Case
from agents_sync.django.models import Conversation

if TYPE_CHECKING:
    BaseAdmin = admin.ModelAdmin[Any]
else:
    BaseAdmin = admin.ModelAdmin

#: The permission that each of the page's buttons needs.
_PERMISSIONS = {
    "approve": "decide",
    "reject": "decide",
    "take_over": "take_over",
    "hand_back": "take_over",
    "reply": "reply",
    "stop": "stop",
}
#: No page shows these columns, so a URL must not filter on them. That would reveal their text.
_PRIVATE_COLUMNS = ("head", "inbox", "metadata", "compaction", "search")
_STOPPABLE = ("running", "queued", "suspended", "interrupted")


class ConversationAdmin(BaseAdmin):
    """Override `get_tenants`, or one of the three methods after it, then `register` it."""

    list_display = ["subject", "customer", "tenant", "badge", "rating", "cost", "activity"]
    list_filter = [lists.StateFilter, lists.RatingFilter, "updated_at"]
    list_per_page = 50
    ordering = ["-updated_at", "-thread_id"]
    sortable_by = ["activity"]
    search_fields = ["title"]  # This shows the box. `get_search_results` does the work.
    search_help_text = _("Words from a conversation, or a user's name, a tenant or an ID.")
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    class Media:
        css = {"all": ["agents_sync/admin.css"]}
        js = ["agents_sync/admin.js"]

    # What an application may override

    def get_tenants(self, request: HttpRequest) -> Collection[Any] | None:
        """The tenants that this member of staff sees, on all three pages. `None` is all."""
        return None

    def is_for_staff(self, pending: Pending) -> bool:
        """Whether staff decide this approval. If not, it is the customer's own to confirm."""
        return True

    def is_own(self, request: HttpRequest, conversation: Conversation) -> bool:
        """Whether it is this member of staff's own, so that they may not decide in it.

        Its user's id is compared with their key, name and address. If it has no user, its tenant
        is compared, since many sites make each user a tenant.
        """
        user: Any = request.user
        address = getattr(user, user.get_email_field_name(), None) or user.pk
        owner = conversation.user_key or conversation.tenant_id
        return owner in map(str, (user.pk, user.get_username(), address))

    def has_action_permission(
        self, request: HttpRequest, action: str, conversation: Conversation
    ) -> bool:
        """Whether they may "decide", "take_over", "reply" or "stop" in this conversation."""
        user: Any = request.user
        return bool(user.has_perm(f"agents_sync.{action}_conversation"))

    # Which rows, and which columns

    def within_tenants(self, request: HttpRequest, rows: QuerySet[Any]) -> QuerySet[Any]:
        rows, tenants = rows.using(runtimes.database()), self._tenant_ids(request)
        if tenants is None:
            return rows
        named = Q(tenant_id__in=tenants - {None})
        return rows.filter(named | Q(tenant_id=None) if None in tenants else named)

    def _tenant_ids(self, request: HttpRequest) -> set[str | None] | None:
        if (tenants := self.get_tenants(request)) is None:
            return None
        tenants = [tenants] if isinstance(tenants, str) else tenants
        return {None if each is None else str(getattr(each, "pk", each)) for each in tenants}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return self.within_tenants(request, super().get_queryset(request))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        title = {"title": gettext("Conversations")}
        return super().changelist_view(request, title | (extra_context or {}))

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return lists.ConversationList

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        return lists.search(request, queryset, search_term), False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Allow deleting only within the visible tenants.

        Django also asks this for each conversation of a user that is being deleted.
        """
        tenants = None if obj is None else self._tenant_ids(request)
        is_theirs = tenants is None or obj.tenant_id in tenants
        return is_theirs and super().has_delete_permission(request, obj)

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        is_private = lookup.partition("__")[0] in _PRIVATE_COLUMNS
        return not is_private and super().lookup_allowed(lookup, value, request)

    @admin.display(description=_("conversation"))
    def subject(self, conversation: Any) -> str:
        return Truncator(str(conversation)).chars(70)

    @admin.display(description=_("user"))
    def customer(self, conversation: Any) -> str:
        user, about = conversation.summary.user or display.NOTHING, conversation.summary.about
        return format_html('{}<span class="agents-below">{}</span>', user, about)

    @admin.display(description=_("tenant"))
    def tenant(self, conversation: Any) -> str:
        if conversation.tenant_id is None:
            return display.NOTHING
        query = urlencode({"tenant_id": conversation.tenant_id})
        return format_html('<a href="?{}">{}</a>', query, conversation.tenant_id)

    @admin.display(description=_("state"))
    def badge(self, conversation: Any) -> Any:
        return conversation.summary.badge

    @admin.display(description=_("rating"))
    def rating(self, conversation: Any) -> str:
        votes = zip("▲▼", conversation.votes, strict=True)
        return " ".join(f"{sign}\xa0{count}" for sign, count in votes if count) or display.NOTHING

    @admin.display(description=_("cost"))
    def cost(self, conversation: Any) -> Any:
        return conversation.spending.cost_text

    @admin.display(description=_("last activity"), ordering="updated_at")
    def activity(self, conversation: Any) -> str:
        when = conversation.updated_at
        when = localtime(when) if is_aware(when) else when
        day, hour = date_format(when, "SHORT_DATE_FORMAT"), time_format(when)
        return format_html('{}<span class="agents-below">{}</span>', day, hour)

    # One conversation

    def get_urls(self) -> list[URLPattern]:
        def url(route: str, view: Callable[..., Any], name: str) -> URLPattern:
            view = self.admin_site.admin_view(view)
            for alias in settings.DATABASES:  # The runtime refuses to write inside a transaction.
                view = transaction.non_atomic_requests(alias)(view)
            return path(f"<int:pk>/{route}", view, name=f"agents_sync_conversation_{name}")

        own = [url("act/", self.act_view, "act"), url("files/<digest>/", self.file_view, "file")]
        return own + super().get_urls()

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        conversation = self._visible(request, object_id)
        if conversation is None:
            messages.warning(request, gettext("That conversation no longer exists."))
            return redirect(self._url("changelist"))
        state = display.status(conversation).state
        version = f"{conversation.last_seq}-{conversation.inbox_version}-{state}"
        if request.GET.get("unless") == version:  # The open page polls for changes.
            return HttpResponse(status=204)

        case = Case(conversation)
        [summary] = display.summaries(self.admin_site, request, [conversation])
        entries, decisions = case.transcript(
            lambda file: self._url("file", conversation.pk, digest_of(file))
        )
        actions = set(_PERMISSIONS.values())
        may = {each: self.has_action_permission(request, each, conversation) for each in actions}
        context = {
            **self.admin_site.each_context(request),
            "title": str(conversation),
            "opts": self.opts,
            "media": self.media,
            "version": version,
            "summary": summary,
            "entries": entries,
            "decisions": decisions,
            "items": [self.item(request, summary, each) for each in case.status.pending],
            "waiting_calls": {p.call_id for p in case.status.pending if p.kind == "approval"},
            "spending": display.spending([conversation])[conversation.thread_id],
            "may": may | {"delete": self.has_delete_permission(request, conversation)},
            "can_stop": state in _STOPPABLE,
            "draft": kwargs.get("draft", ""),
        }
        request.current_app = self.admin_site.name
        template = "admin/agents_sync/conversation/transcript.html"
        return display.PrintableResponse(request, template, context)

    def item(
        self, request: HttpRequest, summary: display.Summary, pending: Pending
    ) -> display.Item:
        """A pending item, with the reason why this member of staff cannot decide it, if any."""
        obstacle = ""
        if pending.kind != "approval" or not self.is_for_staff(pending):
            obstacle = gettext("This is for the user to answer.")
        elif self.is_own(request, summary.conversation):
            obstacle = gettext("Someone else must decide your own request.")
        elif not self.has_action_permission(request, "decide", summary.conversation):
            obstacle = gettext("You do not have permission to decide this.")
        return display.Item(summary, pending, obstacle)

    def file_view(self, request: HttpRequest, pk: int, digest: str) -> HttpResponse:
        conversation = self._visible(request, pk)
        if conversation is None or (file := Case(conversation).file(digest)) is None:
            raise Http404
        is_image, name = (
            file.media_type in transcript.IMAGES,
            display.printable(file.name or "file"),
        )
        headers = {
            "Content-Type": file.media_type if is_image else "application/octet-stream",
            "Content-Disposition": content_disposition_header(not is_image, " ".join(name.split())),
            "Content-Security-Policy": "sandbox",
            "X-Content-Type-Options": "nosniff",
        }
        return HttpResponse(file.data, headers=headers)

    def _visible(self, request: HttpRequest, pk: object) -> Conversation | None:
        conversation: Conversation | None = self.get_object(request, str(pk))
        if not self.has_view_permission(request, conversation):
            raise PermissionDenied
        return conversation

    def _url(self, name: str, *args: object) -> str:
        return reverse(f"{self.admin_site.name}:agents_sync_conversation_{name}", args=args)

    # Actions

    def act_view(self, request: HttpRequest, pk: int) -> Any:
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        if (conversation := self._visible(request, pk)) is None:
            return self.change_view(request, str(pk))
        action = request.POST.get("action", "")
        permission = _PERMISSIONS.get(action)
        if not (permission and self.has_action_permission(request, permission, conversation)):
            raise PermissionDenied
        try:
            getattr(self, f"_{action}")(request, Case(conversation))
        except errors.TakenOverError:
            messages.warning(request, gettext("Hand the conversation back to the agent first."))
        except errors.AgentsError as error:
            messages.error(request, str(error))
            if action == "reply":
                return self.change_view(request, str(pk), draft=request.POST.get("text", ""))
        if "queue" in request.POST:
            return redirect(f"{self.admin_site.name}:agents_sync_approval_changelist")
        return redirect(self._url("change", pk))

    def _approve(self, request: HttpRequest, case: Case) -> None:
        id, by = request.POST.get("id", ""), request.user.get_username()
        self._decide(request, case, Answer.approve(id, by=by))

    def _reject(self, request: HttpRequest, case: Case) -> None:
        id, by = request.POST.get("id", ""), request.user.get_username()
        self._decide(
            request, case, Answer.reject(id, request.POST.get("reason", "").strip(), by=by)
        )

    def _decide(self, request: HttpRequest, case: Case, answer: Answer) -> None:
        pending = next((each for each in case.status.pending if each.id == answer.id), None)
        if pending is None:
            return messages.warning(request, gettext("That no longer waits for a decision."))
        [summary] = display.summaries(self.admin_site, request, [case.conversation])
        if obstacle := self.item(request, summary, pending).obstacle:
            raise PermissionDenied(obstacle)
        if case.runnable is None:
            raise errors.ConfigurationError(
                f"Nothing was decided, since the agent {case.status.agent_id!r} is not registered. "
                "Call runtime.register(...) with it, in an app's agents.py."
            )
        wait_for_call = case.answer(pending, answer)
        verb = "Approved" if answer.kind == "approve" else "Rejected"
        self.log_change(request, case.conversation, f"{verb} {pending.tool_name}.")
        if answer.kind == "reject":
            messages.success(
                request, gettext("You rejected %(tool)s.") % {"tool": pending.tool_name}
            )
            wait_for_call()
        else:
            _tell_result(request, case, pending, wait_for_call())

    def _take_over(self, request: HttpRequest, case: Case) -> None:
        case.runtime.take_over(**case.ids, by=request.user.get_username())
        self.log_change(request, case.conversation, "Took over.")

    def _hand_back(self, request: HttpRequest, case: Case) -> None:
        case.runtime.hand_back(**case.ids)
        self.log_change(request, case.conversation, "Handed back.")

    def _reply(self, request: HttpRequest, case: Case) -> None:
        text = request.POST.get("text", "").replace("\r\n", "\n").strip()
        case.runtime.append(**case.ids, text=text, by=request.user.get_username())
        self.log_change(request, case.conversation, "Replied.")

    def _stop(self, request: HttpRequest, case: Case) -> None:
        if case.runtime.cancel(**case.ids):
            self.log_change(request, case.conversation, "Stopped.")
        else:
            messages.info(request, gettext("There was nothing to stop."))

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        return super().log_change(request, _untitled(obj), message)

    def log_deletions(self, request: HttpRequest, queryset: Any) -> Any:
        untitled: Any = list(map(_untitled, queryset))
        return super().log_deletions(request, untitled)


def _untitled(conversation: Conversation) -> Conversation:
    """A copy with no title, for the admin's log, which must not keep a deleted user's words."""
    untitled = copy(conversation)
    untitled.title = ""
    return untitled


def _tell_result(
    request: HttpRequest, case: Case, pending: Pending, call: transcript.Call | None
) -> None:
    """Say what the approved tool did, which is not always what it was asked to."""
    result = Truncator(display.printable(call.result_text)).chars(300) if call else ""
    values = {"tool": pending.tool_name, "result": result}
    failure = gettext("You approved %(tool)s, but it failed: %(result)s")
    if call is None and case.runtime.status(**case.ids).state == "failed":
        messages.error(request, failure % (values | {"result": gettext("This turn failed.")}))
    elif call is None or call.outcome in ("needs_approval", "asked"):
        text = gettext("You approved %(tool)s. It has not finished. See the conversation for more.")
        messages.warning(request, text % values)
    elif call.outcome == "succeeded":
        messages.success(request, gettext("You approved %(tool)s, and it ran: %(result)s") % values)
    else:
        messages.error(request, failure % values)
