"""The chat page's options and files. tests/web/browser drives the page itself."""

import html
import json
import re
from importlib.resources import files
from urllib.parse import urljoin

import pytest
from django.utils.functional import lazystr

from agents_sync import ConfigurationError
from agents_sync.web.page import Page, PageFiles
from agents_sync.web.replies import Refusal
from scripts.vendor_page import FILES


def served(page=True):
    return PageFiles(page, manage_threads=True, max_upload=None, allow_edits=False, max_body=100)


def links_of(reply):
    return re.findall(r'(?:href|src)="([^"#]+\.(?:js|css))"', reply.body.decode())


def settings_of(reply):
    return json.loads(html.unescape(re.search('data-settings="([^"]*)"', reply.body.decode())[1]))


def theme_of(page):
    return served(page).reply("/any/styles/theme.css").body.decode()


@pytest.mark.parametrize("path", ["", "/"])
def test_its_urls_are_right_with_or_without_a_trailing_slash(path):
    page, url = served(), f"/help/chat/ui{path}"
    reply = page.reply(path)
    assert urljoin(url, settings_of(reply)["routes"]) == "/help/chat/"
    theme = next(link for link in links_of(reply) if "theme" in link)
    file = page.reply(urljoin(url, theme).removeprefix("/help/chat/ui"))
    assert file.headers["Content-Type"] == "text/css; charset=utf-8"
    assert "immutable" in file.headers["Cache-Control"]


def test_a_file_that_changes_gets_a_new_url_and_an_old_url_is_not_cached():
    old, new = served(), served(Page(accent="#123456"))
    assert not {*links_of(old.reply("/"))} & {*links_of(new.reply("/"))}
    theme = next(link for link in links_of(old.reply("/")) if "theme" in link)
    assert new.reply(f"/{theme}").headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("path", ["/v/", "/v/index.html", "/v/../files.py", "/app.js", "/v/x.js"])
def test_only_scripts_and_styles_are_served(path):
    with pytest.raises(Refusal) as refused:
        served().reply(path)
    assert refused.value.reply.status == 404


def test_the_policy_allows_no_inline_code_and_no_other_host():
    policy = served().reply("").headers["Content-Security-Policy"]
    sources = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert (sources["default-src"], sources["script-src"]) == ("'none'", "'self'")
    assert not re.search(r"unsafe|\*|http", policy)


def test_the_applications_words_stay_text_and_may_be_lazy():
    words = '"><script>$title</script> & é'
    lazy = lazystr(words)
    page = Page(title=lazy, greeting=lazy, suggestions=[lazy], links={lazy: lazy}, stylesheet=lazy)
    reply = served(page).reply("", csrf_token="token")
    assert reply.body.count(b"<script") == 1
    settings = settings_of(reply)
    assert (settings["title"], settings["suggestions"]) == (words, [words])
    assert (settings["links"], settings["csrfToken"]) == ([[words, words]], "token")


def test_text_on_the_accent_is_black_or_white_as_contrast_needs():
    light, dark = theme_of(Page(accent=" #0F766E\n", dark_accent="FC0")).splitlines()
    assert "--accent: #0f766e; --on-accent: #fff;" in light
    assert "--accent: #ffcc00; --on-accent: #000;" in dark


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"accent": "teal"}, "in hex"),
        ({"dark_accent": "#fff; color: red"}, "in hex"),
        ({"suggestions": "Hello"}, "must be a list"),
        ({"links": ["/orders"]}, "must be a dict"),
        ({"stylesheet": "https://cdn.example/chat.css"}, "takes a path"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, advice):
    with pytest.raises(ConfigurationError, match=advice):
        Page(**options)


def test_page_is_true_or_a_page():
    with pytest.raises(ConfigurationError, match="Page\\(title="):
        served({"title": "Help"})


def test_the_libraries_ship_with_their_licences_and_versions():
    vendor = files("agents_sync.web.page") / "static" / "vendor"
    names = {name for package in FILES.values() for name in package}
    assert {file.name for file in vendor.iterdir()} == {*names, "versions.json"}
    assert json.loads((vendor / "versions.json").read_text()).keys() == FILES.keys()
