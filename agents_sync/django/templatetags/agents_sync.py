"""`{% agent_chat %}`, which puts the chat in a page."""

from django import template
from django.urls import NoReverseMatch, reverse
from django.utils.safestring import SafeString, mark_safe

from agents_sync.errors import ConfigurationError
from agents_sync.web.page import chat_markup

register = template.Library()


@register.simple_tag(takes_context=True)
def agent_chat(
    context: template.Context,
    name: str = "agent",
    /,
    *args: object,
    mode: str = "panel",
    thread: object = None,
    nonce: object = None,
    **kwargs: object,
) -> SafeString:
    """The chat for the `urls` of that `name`. Other arguments fill in their prefix.

    `mode` is "panel", "bubble" or "page". With `thread`, the chat shows only that conversation.
    `nonce` is for a Content-Security-Policy, and defaults to Django's own `csp_nonce`.
    """
    try:
        page_url = reverse(f"{name}:page", args=args, kwargs=kwargs)
    except NoReverseMatch as error:
        raise ConfigurationError(
            f"agent_chat found no chat named {name!r} that takes those arguments. Include "
            f"urls(agent, name={name!r}, page=True, ...), and pass what its prefix needs."
        ) from error
    return mark_safe(chat_markup(page_url, mode, thread, nonce or context.get("csp_nonce")))
