import pickle

import pytest

from agents_sync import InputError
from agents_sync.model import File, Message, ToolResult
from agents_sync.model.files import MAX_FILE_BYTES
from support.files import PDF, PNG, photo, png, sample


@pytest.mark.parametrize(
    ("name", "data", "media_type"),
    [
        ("IMG_1.JPG", photo(exif=b""), "image/jpeg"),
        ("really a png.jpeg", png(), "image/png"),
        ("v1.2.Pdf", b"junk\n" + PDF.data, "application/pdf"),
        ("bill", PDF.data, "application/pdf"),
        ("notes.MD", b"secret", "text/markdown"),
        ("cars.csv", b"BMW,1\nMZ,2\n" * 9, "text/csv"),
        ("not found.png", b"<html>", "text/plain"),
        *[(name, b"{}", "text/plain") for name in ("a.jsonl", "a.ts", "README", "report.xls")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_bytes_and_then_the_name_give_the_type(tmp_path, name, data, media_type):
    (tmp_path / name).write_bytes(data)
    file = File.from_path(tmp_path / name)
    assert file.data == data
    assert repr(file) == f"File(name={name!r}, media_type={media_type!r}, size={len(data)})"
    for declared in (
        None,
        "",
        "application/octet-stream",
        "application/vnd.ms-excel",
        "video/mp2t",
    ):
        assert File(bytearray(data), declared, name) == file


@pytest.mark.parametrize(
    ("given", "kept"),
    [("TEXT/CSV", "text/csv"), (" text/csv; q=1\n", "text/csv"), ("text/a\r\nb: c", "text/plain")],
)
def test_a_declared_type_of_text_is_normalised(given, kept):
    assert File(b"x", given).media_type == kept


@pytest.mark.parametrize(
    ("data", "media_type", "message"),
    [
        (b"", "image/png", "'f' is empty"),
        (bytes(range(256)), "application/zip", "export a PDF"),
        (bytes(range(256)), "application/pdf", "damaged"),
        (b"x", 3, "media_type must be a string"),
        ("a.png", "image/png", "File.from_path"),
        (b"\xe9t\xe9", "text/plain; charset=utf-8", "not text in the encoding 'utf-8'"),
        (b"x", "text/plain; charset=zlib", "not text in the encoding 'zlib'"),
    ],
)
def test_a_bad_file_is_refused(data, media_type, message):
    with pytest.raises(InputError, match=message):
        File(data, media_type, "f")


def test_a_bad_path_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        File.from_path(tmp_path / "gone.png")
    with (tmp_path / "big.pdf").open("wb") as big:
        big.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 20 MiB"):
        File.from_path(tmp_path / "big.pdf")


def test_messages_and_results_hold_files():
    message = Message.user("Look", [PNG])
    assert (message.text, message.files) == ("Look", (PNG,))
    assert ToolResult("c", "t", "", files=[PNG]).files == (PNG,)


def test_a_copy_keeps_what_was_read_and_converts_nothing(monkeypatch):
    files = [File(sample("lease.docx")), File(b"Tea,\xa35", encoding="cp1252")]
    monkeypatch.setattr("agents_sync.conversion.word.markdown", None)
    message = Message.user("Look", files)
    for copy in (Message.from_dict(message.to_dict()), pickle.loads(pickle.dumps(message))):
        assert copy == message
        assert [file.text() for file in copy.files] == [files[0].markdown, "Tea,£5"]


def test_other_text_leaves_nothing_of_the_original():
    lease = File(sample("lease.docx"), name="lease.docx")
    assert lease.with_text(lease.text()) is lease
    masked = lease.with_text("%PDF- é")
    assert (masked.data, masked.text()) == ("%PDF- é".encode(), "%PDF- é")
    assert (masked.name, masked.media_type) == ("lease.docx.md", "text/markdown")
