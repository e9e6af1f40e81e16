"""Attachments on turns, and getting them back."""

import base64
import hashlib

import pytest

from agents_sync import Agent, File, InputError, Runtime
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Reveal
from support.files import photo, png, sample
from support.stored import any_url, tap  # noqa: F401
from support.web import kinds

PNG = png()
JPEG = photo(exif=b"")


def upload(data, name=None, media_type=None):
    return {"name": name, "media_type": media_type, "data": base64.b64encode(data).decode()}


def send(site, *files, text="Look", **more):
    return site.post("turns", {"input": text, "attachments": list(files), **more})


def fetch(site, data, **options):
    return site.get(f"file?digest={hashlib.sha256(data).hexdigest()}", **options)


@pytest.fixture
def model():
    return ScriptedModel(lambda request: "Seen.")


@pytest.fixture
def site(serve, make_agent, model):
    options = {"uploads": True, "manage_threads": True, "max_body": 1000, "max_upload": 100_000}
    return serve(make_agent(model=model), **options)


def test_a_file_reaches_the_model_and_comes_back_to_its_tenant_alone(site, model):
    assert kinds(send(site, upload(PNG, "shot.png", "image/png")))[-1] == "completed"
    assert model.requests[0].messages[-1].files == (File(PNG, "image/png", "shot.png"),)
    digest = hashlib.sha256(PNG).hexdigest()
    described = {"digest": digest, "name": "shot.png", "media_type": "image/png", "size": len(PNG)}
    assert site.get("history").json()["messages"][0]["files"] == [described]
    response = fetch(site, PNG)
    assert (response.headers["Content-Type"], response.read()) == ("image/png", PNG)
    assert fetch(site, PNG, tenant="bob").refusal() == (403, "forbidden")
    list(site.ask(thread="bobs", tenant="bob"))
    assert fetch(site, PNG, tenant="bob", thread="bobs").refusal() == (404, "not_found")
    stolen = {"input": "Hi", "attachments": [{"digest": digest}]}
    assert site.post("turns", stolen, "bobs", tenant="bob").refusal() == (400, "bad_request")
    assert site.get("file").refusal() == (404, "not_found")


@pytest.mark.parametrize("media_type", ["text/html", "image/svg+xml", "text/javascript", None])
def test_an_upload_is_never_served_as_a_page(site, media_type):
    page = b"<script>alert(1)</script>"
    list(send(site, upload(page, '../a"\r\nSet-Cookie: é.html', media_type)))
    response = fetch(site, page)
    assert response.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert response.headers["Content-Security-Policy"].startswith("sandbox")
    name = "a%22Set-Cookie%3A%20%C3%A9.html"
    assert response.headers["Content-Disposition"] == f"attachment; filename*=UTF-8''{name}"
    assert response.read() == page


def test_files_as_browsers_and_people_send_them(site, model):
    wrapped = base64.encodebytes(PNG).decode().replace("\n", "\r\n")
    files = [
        ({"data": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"}, "image/png"),
        ({"data": wrapped, "name": "C:\\Users\\ann\\A.PNG"}, "image/png"),
        (upload(JPEG, "really-a-jpeg.png", "image/png"), "image/jpeg"),
        (upload(b"a,b\r\n", "orders.csv", "application/vnd.ms-excel"), "text/csv"),
        (upload(b"# Notes", "notes.md", ""), "text/markdown"),
        (upload(b"all:", "Makefile", "application/octet-stream"), "text/plain"),
        (upload(b"It begins with %PDF-", "a.txt", "Text/Plain; charset=utf-8"), "text/plain"),
        (upload(b"%PDF-1.7", "bill", None), "application/pdf"),
    ]
    assert kinds(send(site, *[given for given, _ in files], text=""))[-1] == "completed"
    received = model.requests[0].messages[-1].files
    assert [file.media_type for file in received] == [media_type for _, media_type in files]
    assert (received[1].name, received[1].data) == ("A.PNG", PNG)


def test_a_document_is_read_as_markdown_and_downloaded_as_it_was(site, model):
    name, data = "契約\u3000a\u200d\u202f.docx", sample("lease.docx")
    list(send(site, upload(data, f"\u202e{name}", "application/octet-stream")))
    list(send(site, {"digest": hashlib.sha256(data).hexdigest()}, text="Again", keep_turns=0))
    [file] = model.requests[1].messages[-1].files
    assert (file.name, "# Lease" in file.text()) == (name, True)
    response = fetch(site, data)
    assert response.headers["Content-Type"].endswith("wordprocessingml.document")
    assert response.read() == data


def test_a_data_url_can_give_the_charset(site, model):
    list(send(site, {"data": "data:text/csv;charset=cp1252;base64,VGVhLKM1"}))
    assert model.requests[0].messages[-1].files[0].text() == "Tea,£5"


def test_bad_files_are_refused_in_words_that_can_be_shown(site):
    for files, words in [
        ([upload(bytes(range(256)), "a.png", "image/png")], "'a.png' is damaged"),
        ([upload(b"PK\x03\x04\0", "a.zip")], "export a PDF"),
        ([upload(sample("locked.docx"), "a.docx")], "'a.docx' is protected by a password"),
        ([upload(b"caf\xe9", "a.txt", "text/plain; charset=utf-8")], "Save it as UTF-8"),
        ([upload(b"", "a.txt")], "is empty"),
        ([{"data": "https://example.com/a.png"}], "base64"),
        ([{"data": "é"}], "base64"),
        ([{"data": f"data:{'x' * 1000};base64,eA=="}], "base64"),  # The search for it is bounded.
        ([{"data": 3}], "strings"),
        ([{"file": "x"}], '["data"]'),
        ([{"digest": ["x"]}], "no file with that digest"),
        ({"data": "eA=="}, "must be a list"),
    ]:
        response = site.post("turns", {"input": "Look", "attachments": files})
        assert (response.status, words in response.json()["message"]) == (400, True), words
    assert site.get("status").status == 404


def test_the_limits(site, serve):
    half = upload(b"x" * 50_000, "a.txt")
    for response in [
        send(site, half, half, upload(b"x")),
        send(site, half, half, half),
        send(site, *[upload(b"x")] * 11),
        send(site, text="x" * 1000),
    ]:
        assert response.refusal() == (413, "too_large")
    assert kinds(send(site, half, half))[-1] == "completed"
    assert send(serve(site.agent), upload(PNG)).refusal() == (403, "forbidden")


def test_a_file_that_the_model_cannot_take_is_refused_before_an_edit_removes_anything(site, model):
    def refuse(file):
        raise InputError("This model takes no images.")

    list(site.ask())
    model.check_file = refuse
    assert send(site, upload(PNG), keep_turns=0).json()["message"] == "This model takes no images."
    assert len(site.get("history").json()["messages"]) == 2


def test_an_edit_keeps_a_file_by_its_digest(site, model):
    list(send(site, upload(PNG, "a.png"), upload(JPEG, "b.jpg")))
    list(send(site, {"digest": hashlib.sha256(PNG).hexdigest()}, text="Again", keep_turns=0))
    [query] = model.requests[1].messages
    assert query.files == (File(PNG, "image/png", "a.png"),)
    assert (fetch(site, PNG).status, fetch(site, JPEG).status) == (200, 404)


@pytest.mark.parametrize("framework", ["flask"])
@pytest.mark.parametrize("is_sent_again", [False, True])
@pytest.mark.parametrize("wants", ["edit", "download"])
def test_a_request_for_a_file_that_another_edit_is_erasing_comes_after_that_edit(
    serve,
    any_url,  # noqa: F811
    model,
    wants,
    is_sent_again,
):
    """The other edit commits after the file is found in the history, and before it is read."""
    with Runtime(any_url) as runtime:
        site = serve(Agent("a", model=model, runtime=runtime), uploads=True, manage_threads=True)
        list(send(site, upload(PNG)))
        tap(
            runtime._store,
            "file",
            before=lambda: list(send(site, text="No file", keep_turns=0)),
            after=lambda: is_sent_again and list(send(site, upload(PNG), keep_turns=0)),
        )
        if wants == "download":
            response = fetch(site, PNG)
            assert (response.status, response.read() == PNG) == (
                (200, True) if is_sent_again else (404, False)
            )
            return
        response = send(site, {"digest": hashlib.sha256(PNG).hexdigest()}, keep_turns=0)
        if is_sent_again:
            assert kinds(response)[-1] == "completed"
            assert [each.data for each in model.requests[3].messages[0].files] == [PNG]
        else:
            assert response.refusal() == (400, "bad_request")


def test_two_files_with_the_same_bytes_keep_their_names(site, model):
    list(send(site, upload(PNG, "a.png"), upload(PNG, "b.png")))
    digest = hashlib.sha256(PNG).hexdigest()
    list(send(site, *[{"digest": digest, "name": f"{x}.png"} for x in "ab"], keep_turns=0))
    assert [file.name for file in model.requests[1].messages[0].files] == ["a.png", "b.png"]
    assert site.get(f"file?digest={digest}&name=b.png").headers.get_filename() == "b.png"


def test_a_tools_file_is_served_only_if_its_result_is_revealed(serve, make_agent):
    def chart() -> File:
        """Draw."""
        return File(PNG, "image/png", "chart.png")

    agent = make_agent(call("chart"), "Done.", tools=[chart])
    hiding = serve(agent, uploads=True)
    showing = serve(agent, uploads=True, reveal=Reveal(results=True))
    list(showing.ask())
    assert "files" not in hiding.get("history").json()["messages"][2]
    assert fetch(hiding, PNG).status == 404
    assert showing.get("history").json()["messages"][2]["files"][0]["name"] == "chart.png"
    assert fetch(showing, PNG).read() == PNG
