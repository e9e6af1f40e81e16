import pytest

from agents_sync import InputError
from agents_sync.model import File, Message, ToolResult
from agents_sync.model.files import MAX_FILE_BYTES


@pytest.mark.parametrize(
    ("name", "media_type"),
    [
        ("IMG_1.JPG", "image/jpeg"),
        ("a b.jpeg", "image/jpeg"),
        ("v1.2.Pdf", "application/pdf"),
        ("notes.MD", "text/markdown"),
    ],
)
def test_a_path_gives_the_name_and_the_type(tmp_path, name, media_type):
    (tmp_path / name).write_bytes(b"secret")
    file = File.from_path(tmp_path / name)
    assert file == File(b"secret", media_type, name)
    assert repr(file) == f"File(name={name!r}, media_type={media_type!r}, size=6)"


@pytest.mark.parametrize("given", ["IMAGE/JPEG", " image/jpeg; q=1\n", "image/jpg"])
def test_a_media_type_is_normalised(given):
    assert File(bytearray(b"x"), given) == File(b"x", "image/jpeg")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_as_editors_save_it(encoding):
    assert File("é\r\n".encode(encoding), "text/csv").text() == "é\r\n"


@pytest.mark.parametrize(
    ("data", "media_type", "message"),
    [
        (b"", "image/png", "'f' is empty"),
        (b"x", "application/zip", "'application/zip', which is not supported"),
        (b"x", "image/svg+xml", "not supported"),
        (b"x", "text/a\r\nb: c", "not supported"),
        (b"x", None, "not supported"),
        ("a.png", "image/png", "File.from_path"),
        (b"\xe9t\xe9", "text/plain", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused(data, media_type, message):
    with pytest.raises(InputError, match=message):
        File(data, media_type, "f")


def test_a_bad_path_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        File.from_path(tmp_path / "gone.png")
    with pytest.raises(InputError, match="media_type="):
        File.from_path(tmp_path / "a.docx")
    with (tmp_path / "big.pdf").open("wb") as big:
        big.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 20 MiB"):
        File.from_path(tmp_path / "big.pdf")


def test_messages_and_results_hold_files():
    file = File(b"x", "image/png")
    message = Message.user("Look", [file])
    assert (message.text, message.files) == ("Look", (file,))
    assert ToolResult("c", "t", "", files=[file]).files == (file,)
