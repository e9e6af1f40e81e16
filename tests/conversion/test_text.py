"""Text in the encodings that people's programs save."""

import pytest

from agents_sync import File
from support.files import sample

FRENCH = "plat;prix\r\nCrème brûlée;6,50 €\r\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(FRENCH, each) for each in [*UNICODE, "cp1252"]],
        ("name\r\nJosé\r\n", "cp1252"),
        ("a;b\r\n1;5 €\r\n", "cp1252"),
        ("It’s “fine” – ok\r\n", "cp1252"),
        ("Name;Ort\r\nMüller;Köln\r\nWeiß;Gießen\r\n", "cp1252"),
        ("Name;Ort\r\nMüller;Köln\r\nWeiß;Gießen\r\n", "cp850"),
        ("plat;prix\rCrème brûlée;6,50\r", "mac_roman"),
        ("imię;miasto\r\nŁukasz;Łódź\r\nMałgorzata;Kraków\r\n", "cp1250"),
        ("имя;город\r\nИван;Москва\r\n", "cp1251"),
        ("όνομα;πόλη\r\nΓιώργος;Αθήνα\r\n", "cp1253"),
        ("שם,עיר\r\nדוד,ירושלים\r\n", "cp1255"),
        ("الاسم,المدينة\r\nمحمد,القاهرة\r\n", "cp1256"),
        ("姓名,城市\r\n张伟,北京\r\n", "gb18030"),
        ("名前,都市\r\n田中,東京です\r\n", "cp932"),
        ("이름,도시\r\n김민수,서울\r\n", "cp949"),
        ("\x1b[31mFAILED\x1b[0m é\n", "utf-8"),
        ("8=FIX.4.2\x019=65\x01", "ascii"),
        ("a,b\r\n1,2\r\n\x1a", "ascii"),
        ('<meta charset="windows-1252">é ü €', "utf-8"),
        pytest.param("a,b\n" * 100_000 + FRENCH, "utf-8", id="accents only at the end"),
    ],
)
def test_the_model_reads_the_same_text(text, encoding):
    file = File(text.encode(encoding), name="a.csv")
    assert (file.text(), file.data) == (text, text.encode(encoding))


def test_a_csv_that_libreoffice_saved_for_windows():
    assert "00042;Crème brûlée;1.2.26;15%;6.50€" in File(sample("orders.csv")).text()


def test_an_encoding_or_a_charset_settles_any_doubt(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"Tea,\xa35")
    assert File.from_path(path, encoding="cp1252").text() == "Tea,£5"
    assert File.from_path(path, 'text/csv; Charset="Windows-1250"').text() == "Tea,Ł5"
    assert File(b"5 \x80", "text/csv; charset=ISO-8859-1").text() == "5 €"
