import dataclasses
import io
import json
import os
import re
import shutil
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
from junitparser import JUnitXml
from markdown_it import MarkdownIt
from rich.console import Console
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from lab import invoke
from subclass_lab import Report, Result
from subclass_lab.reports import html, junit, markdown, stored, terminal

NASTY = (
    '</script><img src=x onerror="document.title=1">|```*b*[l](http://a.b) @me \x1b[2J\x00\udc80'
)
SPELLED = NASTY.replace("\x1b", r"\x1b").replace("\x00", r"\x00").replace("\udc80", r"\udc80")
REPORT = Report(
    {"torch": "2.13.0", "python": "3.11.7", "device": "cpu"},
    (
        Result(NASTY, "copy.a[p=1]", "copy", "fail", "wrong", NASTY, rule=NASTY, fix="mend it"),
        Result(NASTY, "copy.a[p=2]", "copy", "pass"),
        Result(NASTY, "cache.b", "cache", "skip", message=NASTY),
        Result("Other", "copy.a[p=1]", "copy", "fail", "raised", "boom", known="accepted"),
        Result("Other", "cache.b", "cache", "upstream", "crash", "segfault"),
        Result("Other", "cache.c", "cache", "skip", change="lost", was="pass"),
    ),
    {NASTY: [NASTY]},
)
GOLDEN = Path(__file__).parent / "golden" / "report-v1.json"
SCHEMA = json.loads(resources.files("subclass_lab").joinpath("report.schema.json").read_text())


def test_every_format_is_written_and_the_json_meets_its_schema(tmp_path):
    paths = {name: tmp_path / name for name in ("json", "junit", "markdown", "html")}
    options = [word for name, path in paths.items() for word in (f"--{name}", path)]
    only = "weights-only,ops.opinfo[op=abs]"
    assert (
        invoke("check", "broken.serialization:ForgetsTags", "--only", only, *options).exit_code == 1
    )
    assert all("x.tags[0] is missing" in path.read_text() for path in paths.values())
    for text in (paths["json"].read_text(), REPORT.to_json(), GOLDEN.read_text()):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_the_schema_names_every_key():
    document = json.loads(REPORT.to_json())
    assert document.keys() == SCHEMA["properties"].keys()
    assert document["results"][0].keys() == SCHEMA["$defs"]["result"]["properties"].keys()
    document["results"][0]["status"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, SCHEMA)


def test_schema_1_opens_whole():
    written, read = json.loads(GOLDEN.read_text()), json.loads(stored.load(GOLDEN).to_json())
    for old, new in zip(written.pop("results"), read.pop("results"), strict=True):
        assert old.items() <= new.items()
    assert written.items() <= read.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{\n oops", "line 2: not valid JSON"),
        ("[]", "is not a report"),
        ("[" * 100_000, "nested too deeply"),
        ('{"schema": 2}', "upgrade subclass-lab"),
        ('{"schema": 1, "environment": {}}', "it has no results"),
        ('{"schema": 1, "environment": {}, "results": [{"subject": 3}]}', "its subject is 3"),
        ('{"schema": 1, "environment": {}, "results": []}', "no cell of one subject in common"),
        (None, "larger than the limit of 100 MB"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_diff_refuses_a_bad_report(tmp_path, text, message):
    path = tmp_path / "bad.json"
    path.write_text(text or "")
    if text is None:
        os.truncate(path, 2**30)
    done = invoke("diff", GOLDEN, path)
    assert done.exit_code == 2
    assert message in done.output


def test_junit_fails_what_fails_the_run():
    document = JUnitXml.fromstring(junit.render(REPORT).encode())
    assert (document.tests, document.failures, document.skipped) == (6, 2, 3)
    suite = next(iter(document))
    assert suite.name == SPELLED
    assert next(iter(suite)).result[0].message == f"fail: {SPELLED}"
    interrupted = junit.render(dataclasses.replace(REPORT, complete=False))
    assert JUnitXml.fromstring(interrupted.encode()).errors == 1


def test_markdown_keeps_text_as_text():
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown.render(REPORT))
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} == {"text", "strong_open", "strong_close"}
    assert SPELLED in [token.content for token in inline]
    assert any(token.type == "fence" and SPELLED in token.content for token in tokens)


def shown_in_a_terminal(report, verbose=False):
    console = Console(width=120, record=True, file=io.StringIO())
    terminal.show_report(report, console, verbose)
    return console.export_text()


def upstream(name, kind, avoidable):
    more = {"fix": "f", "avoidable": avoidable, "heading": f"<{name}>"}
    return Result("S", name, "copy", "upstream", kind, f"<{name}>", **more)


MIXED = Report(
    REPORT.environment,
    (
        upstream("copy.loud", "raised", True),
        upstream("copy.fate", "wrong", False),
        Result("S", "copy.skipped", "copy", "skip", message="<copy.skipped>"),
        upstream("copy.trap", "wrong", True),
        Result("S", "copy.mild", "copy", "warn", "wrong", "<copy.mild>", harm="low"),
        Result("S", "copy.own", "copy", "fail", "raised", "<copy.own>", harm="high"),
    ),
)


def order_in(text):
    return list(dict.fromkeys(re.findall(r"(?:<|&lt;)copy\.(\w+)", text)))


def test_the_terminal_folds_what_the_author_cannot_mend():
    folded, unfolded = shown_in_a_terminal(MIXED), shown_in_a_terminal(MIXED, verbose=True)
    assert order_in(folded) == ["own", "mild", "trap"]
    assert "2 other faults of torch. --verbose says what was not tested" in folded
    assert order_in(unfolded) == ["own", "mild", "trap", "skipped", "fate", "loud"]


@pytest.mark.parametrize("form", [markdown, html])
def test_every_format_has_the_same_order_and_counts(form):
    text = form.render(MIXED).partition("Findings (1)")[2]
    assert order_in(text) == ["own", "mild", "trap", "fate", "loud"]
    assert re.findall(r"(?:avoid it|shows too) \((\d)\)", text) == ["1", "2"]
    assert "2 findings: 1 high, 1 low." in form.render(MIXED)


def test_a_notebook_shows_findings_as_text():
    shown = REPORT._repr_html_()
    assert "mend it" in shown
    assert "&lt;img" in shown
    assert "<img" not in shown
    assert "\x1b" not in shown + str(REPORT)


@pytest.fixture
def page(tmp_path):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"]
    flags = ["--headless", "--no-first-run", "--window-size=1400,900"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(f"--disable-{name}" for name in quiet)]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):  # Chromium demands it of root
        options.add_argument(flag)
    path = tmp_path / "report.html"
    path.write_text(html.render(REPORT), encoding="utf-8")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.get(path.as_uri())
        yield chromium


def test_the_page_in_a_browser(page):
    def visible(selector):
        return [e.text for e in page.find_elements(By.CSS_SELECTOR, selector) if e.is_displayed()]

    def click(selector):
        page.find_element(By.CSS_SELECTOR, selector).click()

    def reset():
        click("[type=reset]")
        WebDriverWait(page, 10).until(lambda _: len(visible(".badge")) == 4)

    assert page.get_log("browser") == []
    assert page.find_elements(By.CSS_SELECTOR, "img, [src], [href]") == []
    assert visible("thead th") == [SPELLED, "Other"]
    assert visible("td button") == ["1/2 fail", "known", "skip", "upstream", "fail"]
    assert SPELLED in visible("dd.seen")

    click("td button.upstream")
    assert (visible(".badge"), visible("dd.seen")) == (["UPSTREAM"], ["segfault"])
    reset()
    page.find_element(By.ID, "search").send_keys("BOOM")
    assert (visible(".badge"), visible("tbody th")) == (["KNOWN"], ["copy.a"])
    reset()
    Select(page.find_element(By.ID, "subject")).select_by_visible_text("Other")
    Select(page.find_element(By.ID, "area")).select_by_visible_text("cache")
    click("input[value=upstream]")
    assert (visible(".badge"), visible("td button")) == (["LOST"], ["fail"])
