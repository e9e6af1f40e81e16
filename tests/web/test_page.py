"""The chat's options, files and routes. tests/web/browser drives the chat itself."""

import base64
import json
import re
from importlib.resources import files
from urllib.parse import urljoin

import flask
import pytest
from django.template import Context, Engine
from django.test import override_settings
from django.urls import include, path
from django.utils.functional import lazystr

from agents_sync import ConfigurationError
from agents_sync.web import Owner, Page
from agents_sync.web.django import urls
from agents_sync.web.flask import blueprint
from agents_sync.web.page.words import shipped
from scripts.vendor_page import FILES
from support.web import set_up_django

one_framework = pytest.mark.parametrize("framework", ["flask"])


def get(site, path):
    return site.request("GET", urljoin("/chat/", path), tenant=None)


def settings_of(site, lang="en"):
    return json.loads(get(site, f"ui/settings.json?lang={lang}").read())


@pytest.mark.parametrize("path", ["/chat/ui", "/chat/ui/"])
def test_its_urls_are_right_with_or_without_a_trailing_slash(make_agent, serve, path):
    site = serve(make_agent(), page=True)
    page = get(site, path).read().decode()
    style, script, routes = [urljoin(path, url) for url in re.findall(r'="(\.[^"]*)"', page)]
    assert (script, routes) == ("/chat/ui/agent-chat.js", "/chat/")
    assert get(site, script).headers["Content-Type"] == "text/javascript; charset=utf-8"
    assert "immutable" in get(site, style).headers["Cache-Control"]


def test_only_a_file_of_this_version_is_kept_for_ever(make_agent, serve):
    site = serve(make_agent(), page=True)
    assert get(site, "ui/old/index.css").headers["Cache-Control"] == "no-store"
    client = get(site, "ui/client.js")
    assert client.headers["Cache-Control"] == "public, max-age=300"
    [module] = re.findall(r'from "(.*)"', client.read().decode())
    assert b"export async function connect" in get(site, f"ui/{module}").read()


@one_framework
@pytest.mark.parametrize("name", ["index.html", "%2E%2E/files.py", "x.js", "client/types.d.ts"])
def test_only_scripts_styles_and_words_are_served(make_agent, serve, name):
    assert get(serve(make_agent(), page=True), f"ui/v/{name}").refusal() == (404, "not_found")


@one_framework
def test_the_policy_allows_no_inline_code_and_no_other_host(make_agent, serve):
    policy = get(serve(make_agent(), page=True), "ui").headers["Content-Security-Policy"]
    sources = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert (sources["default-src"], sources["script-src"]) == ("'none'", "'self'")
    assert not re.search(r"unsafe|\*|http", policy)


@one_framework
def test_the_applications_words_stay_text_and_may_be_lazy(make_agent, serve):
    words = '"><script>$title</script> & é'
    lazy = lazystr(words)
    texts = dict.fromkeys(["title", "greeting", "stylesheet", "lang"], lazy)
    page = Page(**texts, suggestions=[lazy], links={lazy: lazy}, words={"send": lazy})
    site = serve(make_agent(), page=page)
    assert get(site, "ui").read().count(b"<script") == 1
    settings = settings_of(site)
    assert settings["words"] == dict.fromkeys(["title", "greeting", "send"], words)
    assert (settings["suggestions"], settings["links"]) == ([words], [[words, words]])


@one_framework
def test_the_page_is_in_the_language_that_it_is_given(make_agent, serve):
    assert b'<html lang="de"' in get(serve(make_agent(), page=Page(lang="de")), "ui").read()


@one_framework
def test_the_words_of_the_nearest_language_win(make_agent, serve):
    words = {"pt_BR": {"send": "Mandar"}, "pt": {"send": "Enviar", "stop": "Parar"}, "send": "Go"}
    site = serve(make_agent(), page=Page(words=words))
    for lang, language, expected in [
        ("pt-br", "en", {"title": "Assistant", "send": "Mandar", "stop": "Parar"}),
        ("pt-PT", "en", {"title": "Assistant", "send": "Enviar", "stop": "Parar"}),
        ("ES-mx", "es", {"title": "Asistente", "send": "Go"}),
    ]:
        settings = settings_of(site, lang)
        assert (settings["language"], settings["words"]) == (language, expected)


@pytest.mark.parametrize("language", ["de", "fr", "es"])
def test_a_translation_has_every_text_with_its_placeholders(language):
    english, translated = (
        {name: sorted(re.findall(r"{\w+}", text)) for name, text in shipped()[each].items()}
        for each in ("en", language)
    )
    assert translated == english


@one_framework
def test_text_on_the_accent_is_black_or_white_as_contrast_needs(make_agent, serve):
    site = serve(make_agent(), page=Page(accent=" #0F766E\n", dark_accent="FC0"))
    colours = list(settings_of(site)["theme"].values())
    assert colours == ["light-dark(#0f766e, #ffcc00)", "light-dark(#fff, #000)"]


def test_a_visitor_is_told_apart_and_gets_only_their_own_latest_conversation(make_agent, serve):
    def authorize(request, thread_id):
        user = request.headers.get("X-Tenant")
        return "acme" if user == "shared" else Owner("acme", user)

    agent = make_agent("Hi.")
    agent.invoke("Hello", thread_id="of-ann", tenant_id="acme", user_id="ann")
    site = serve(agent, page=True, authorize=authorize)
    ann, bob, shared = (site.get("visitor", tenant=x).json() for x in ("ann", "bob", "shared"))
    assert len({ann["id"], bob["id"], shared["id"]}) == 3
    assert (ann["latest"], bob["latest"], shared["latest"]) == ("of-ann", None, None)
    assert site.get("visitor", tenant=None).refusal() == (403, "forbidden")


def test_a_check_refuses_a_file_as_a_turn_would_and_stores_nothing(make_agent, serve):
    site = serve(make_agent(), page=True, uploads=True)

    def check(data):
        file = {"name": "a.zip", "data": base64.b64encode(data).decode()}
        return site.post("check", {"attachments": [file]})

    assert check(b"Plain text").json() == {}
    assert check(b"PK\0\0").refusal() == (400, "bad_request")
    assert site.agent.runtime.threads(tenant_id="ann") == []


MARKUP = (
    '<script type="module" src="/tickets/7/chat/ui/agent-chat.js" nonce="n"></script>'
    '<agent-chat src="/tickets/7/chat/" mode="bubble" thread="&lt;a&quot;"></agent-chat>'
)
OPTIONS = {"name": "support", "authorize": lambda *_: "ann", "page": True}


def test_flasks_templates_can_place_the_chat(make_agent):
    app = flask.Flask("site")
    app.register_blueprint(blueprint(make_agent(), **OPTIONS), url_prefix="/tickets/<int:pk>/chat")

    def render(arguments):
        with app.test_request_context():
            return flask.render_template_string(f"{{{{ agent_chat({arguments}) }}}}", id='<a"')

    assert render("'support', pk=7, mode='bubble', thread=id, nonce='n'") == MARKUP
    for arguments, advice in [("'support'", "its prefix"), ("'support', pk=7, mode='x'", "panel")]:
        with pytest.raises(ConfigurationError, match=advice):
            render(arguments)


def test_djangos_templates_can_place_the_chat(make_agent):
    set_up_django()
    engine = Engine(libraries={"agents_sync": "agents_sync.django.templatetags.agents_sync"})

    def render(arguments):
        template = engine.from_string(f"{{% load agents_sync %}}{{% agent_chat {arguments} %}}")
        return template.render(Context({"id": '<a"', "csp_nonce": "n"}))

    patterns = (path("tickets/<int:pk>/chat/", include(urls(make_agent(), **OPTIONS))),)
    with override_settings(ROOT_URLCONF=patterns):
        for prefix in "7", "pk=7":
            assert render(f"'support' {prefix} mode='bubble' thread=id") == MARKUP
        with pytest.raises(ConfigurationError, match="no chat named 'sales'"):
            render("'sales' 7")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"accent": "teal"}, "in hex"),
        ({"dark_accent": "#fff; color: red"}, "in hex"),
        ({"suggestions": "Hello"}, "must be a list"),
        ({"links": ["/orders"]}, "must be a dict"),
        ({"stylesheet": "https://cdn.example/chat.css"}, "takes a path"),
        ({"script": "//cdn.example/chat.js"}, "takes a path"),
        ({"words": {"sned": "Go"}}, "Did you mean 'send'"),
        ({"words": {"de": {"Senden!": "Los"}}}, "no text named"),
        ({"words": {"German": {"send": "Los"}}}, "under a language"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, advice):
    with pytest.raises(ConfigurationError, match=advice):
        Page(**options)


def test_page_is_true_or_a_page(make_agent):
    with pytest.raises(ConfigurationError, match="Page\\(title="):
        blueprint(make_agent(), authorize=lambda *_: "ann", page={"title": "Help"})


def test_the_libraries_ship_with_their_licences_and_versions():
    vendor = files("agents_sync.web.page") / "static" / "vendor"
    names = {name for package in FILES.values() for name in package}
    found = {file.relative_to(vendor).as_posix() for file in vendor.rglob("*.*")}
    assert found == {*names, "versions.json"}
    assert json.loads((vendor / "versions.json").read_text()).keys() == FILES.keys()
