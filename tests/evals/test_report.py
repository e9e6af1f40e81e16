"""What counts as worse, and the report in a terminal, in a browser and in CI."""

import pytest

from agents_sync.evals import Case, Report, Result
from support import terminal
from support.browser import chromium

MARKUP = '</div><img src=x onerror="document.title=1"><script>document.title=1</script>[red]\x1b[2J'


def report_of(*scores, repeat=1, text="Text."):
    """Each score is how many runs of one case the old variant and the new one passed."""
    rows = []
    for score in scores:
        case = Case(text, expected=text, name=text, history=[{"role": "user", "content": text}])
        rows.append({
            name: [Result(case, name, text, passed=n < won, reasons=[text]) for n in range(repeat)]
            for name, won in zip(["old", "new"], score, strict=True)
        })  # fmt: skip
    return Report(rows)


@pytest.mark.parametrize(
    ("scores", "repeat", "regressions", "words"),
    [
        ([(1, 0)] * 5, 1, 5, "within the noise"),
        ([(1, 0)] * 6, 1, 6, "new is worse than old, beyond the noise"),
        ([(0, 1)] * 12 + [(1, 0)], 1, 1, "new is better than old, beyond the noise"),
        ([(3, 2), (2, 1), (2, 3)], 3, 0, "within the noise"),
        ([(3, 1), (3, 3)], 3, 1, "within the noise"),
        ([(3, 2)] * 10, 3, 10, "new is worse than old, beyond the noise"),
        ([(20, 12), (12, 20)], 20, 1, "within the noise"),
        ([(1, 1), (0, 0)], 1, 0, "the same as old"),
    ],
)
def test_a_change_is_told_from_noise(scores, repeat, regressions, words):
    report = report_of(*scores, repeat=repeat)
    first, second, *_ = str(report).splitlines()
    assert len(report.regressions) == regressions
    assert ("got worse" in first) == bool(regressions) and words in second


def test_text_stays_text_in_a_terminal():
    shown = str(report_of((1, 0), text="[red]a\x1b[2J"))
    assert "[red]a\\u001b[2J" in shown and "\x1b" not in shown


def test_a_variants_name_stays_text_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    name = "[/v2]\x1b[2J"
    shown = str(Report([{name: [Result(Case("a"), name, passed=True)]}]))
    assert "[/v2]\\u001b[2J" in shown and "\x1b" not in shown


def test_a_case_with_nothing_to_check_is_shown_with_no_score():
    case = Case("Hi.")
    report = Report([{name: [Result(case, name, f"From {name}.")] for name in ("old", "new")}])
    assert "From old." in str(report) and "From new." in str(report)
    assert (report.pass_rates, report.regressions) == ({}, [])


@pytest.mark.browser
def test_the_page_leads_with_what_got_worse_loads_nothing_and_keeps_text_as_text(tmp_path):
    path, requests = tmp_path / "report.html", []
    report_of((1, 1), (0, 1), (1, 0), text=MARKUP).save(path)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.locator("h2").all_inner_texts() == ["Got worse 1", "Got better 1", "Passed 1"]
        assert page.locator(".input:visible").all_text_contents() == [MARKUP]
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert requests == [path.as_uri()]


def test_the_summary_has_the_total_cost_and_the_median_time(tmp_path):
    runs = [Result(Case("a"), "v", "A", passed=True, cost=0.25, seconds=n) for n in (1, 2, 9)]
    report = Report([{"v": runs}])
    report.save(tmp_path / "report.html")
    for text in str(report), (tmp_path / "report.html").read_text():
        assert "$0.75" in text and "2.0 s" in text


SUITE = """
from agents_sync import Agent, Skill
from agents_sync.evals import Case, evaluate

right, half = (Agent("a", skills=[Skill("s", implemented_by=f)]) for f in (str.upper, str.strip))
cases = [Case("a", expected="A"), Case("B", expected="B")]
better = lambda: evaluate({"old": half, "new": right}, cases)
worse = lambda: evaluate({"old": right, "new": half}, cases)
alone = lambda: evaluate(half, cases)
broken = lambda: evaluate(right, cases, checks=[lambda case, result: 1 / 0])
nothing = lambda: None
"""


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("suite:better --save report.html", 0, "No regressions."),
        ("suite:worse", 1, "1 case got worse."),
        ("suite:alone", 1, "1 of 2 cases failed."),
        ("suite:alone --fail-under 0.5", 0, "50%"),
        ("suite:broken", 1, "ZeroDivisionError"),
        ("suite:nothing", 2, "returns evaluate"),
        ("suite:better --save missing/report.html", 2, "no folder"),
    ],
)
def test_the_commands_exit_status_suits_ci(tmp_path, arguments, status, words):
    (tmp_path / "suite.py").write_text(SUITE)
    code, out, err = terminal.run("eval", *arguments.split(), cwd=tmp_path)
    assert code == status and words in out + err
    assert (tmp_path / "report.html").exists() == ("--save report" in arguments)
