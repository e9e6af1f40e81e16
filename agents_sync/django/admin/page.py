"""The base of the two admin pages that are a report, with no rows of their own to open."""

from typing import Any, cast

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import URLPattern
from django.utils.text import capfirst

from agents_sync.django.admin.conversations import BaseAdmin, ConversationAdmin
from agents_sync.django.admin.display import PrintableResponse
from agents_sync.django.models import Conversation


class Page(BaseAdmin):
    template: str

    @property
    def conversations(self) -> ConversationAdmin:
        return cast(ConversationAdmin, self.admin_site.get_model_admin(Conversation))

    def get_context(self, request: HttpRequest) -> dict[str, Any]:
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        return [url for url in super().get_urls() if (url.name or "").endswith("_changelist")]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> TemplateResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        context = {
            **self.admin_site.each_context(request),
            "title": capfirst(self.opts.verbose_name_plural),
            "opts": self.opts,
            "media": self.conversations.media,
            **self.get_context(request),
        }
        request.current_app = self.admin_site.name
        return PrintableResponse(request, self.template, context)
