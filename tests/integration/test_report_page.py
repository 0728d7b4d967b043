"""The report's page, in headless Chromium."""

import base64
import gzip
import json
import random
import re
from contextlib import contextmanager
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import mechdx
from mechdx.diagnosis.page import html as reports
from mechdx.diagnosis.page import wording
from mechdx.diagnosis.records import DiagnosisPlan, Group, PlanStep
from tests.support import browser as browsers
from tests.support import reports as made
from tests.support.paths import ROOT

HOSTILE = "</script><img src=x onerror=alert(1)><!--<script> `<b>bold</b>` \u2028 &amp; '\" </iframe>{{ 7 }}"


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as chromium:
        yield chromium


@pytest.fixture
def opened(browser, tmp_path):
    """Every visit must end without a console error or a request."""

    @contextmanager
    def opened(html, **options):
        (tmp_path / "index.html").write_bytes(html.encode())
        with browsers.visit(browser, tmp_path / "index.html", **options) as seen:
            yield seen.page
            assert (seen.errors, seen.requests) == ([], [])

    return opened


def resolve_options(page):
    page.locator("[data-state=busy]").first.wait_for(state="detached")
    assert page.locator("[data-state=failed]").all_text_contents() == []


def open_everything(page):
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    page.locator(":is([data-figure], [data-cases]):not([data-state])").first.wait_for(state="detached")
    resolve_options(page)


def ids(place):
    return place.locator(".case .id").all_text_contents()


def test_the_browser_helper_sees_errors_and_requests(browser, tmp_path):
    (tmp_path / "bad.html").write_text("<img src='other.png'><script>console.error('said'); alert('hi'); no()</script>")
    with browsers.visit(browser, tmp_path / "bad.html") as seen:
        assert seen.requests == [(tmp_path / "other.png").as_uri()]
        assert {"said", "dialog: hi", "no is not defined"} <= set(seen.errors)


def test_the_first_screen_and_the_bars_need_no_javascript(opened):
    report = made.report()
    with opened(reports.page(report), javascript=False, height=720) as page:
        header = page.locator("header")
        for text in (report.verdict, "topic is sums", "18 of 20 failures", "It held", "a correlation"):
            assert text in header.inner_text()
        assert report.remedy.text in header.inner_text() and "self_consistency" in header.inner_text()
        assert "Typos" not in header.inner_text()
        assert header.bounding_box()["y"] + header.bounding_box()["height"] < 720
        assert header.locator("code").all_text_contents() == ["topic"]

        rows = page.locator("#finding-1 .half .bar").all()
        for row, bar in zip(rows, report.findings[0].bars, strict=True):
            track, fill, interval = (row.locator(name).bounding_box() for name in (".track", ".fill", ".interval"))
            ends = (fill["x"] + fill["width"], interval["x"], interval["x"] + interval["width"])
            drawn = [(end - track["x"]) / track["width"] for end in ends]
            assert drawn == pytest.approx([bar["value"], bar["low"], bar["high"]], abs=0.003)
            assert row.inner_text().startswith(bar["label"])
            assert bar["half"] in row.locator("xpath=../h4").inner_text().lower()

        assert page.locator("#finding-1 .tag").all_text_contents() == ["confirmed", "correlation"]
        assert page.locator("#finding-2 .tag").all_text_contents() == ["not confirmed", "intervention", "weakness"]
        assert page.locator("pre").all_text_contents() == [
            "fixed = report.apply(model)",
            "fixed = report.remedies[1].apply(model)",
        ]
        assert [" ".join(text.split()) for text in page.locator(".reasons > div").all_inner_texts()] == [
            "logit_lens circuit It needs weights.",
            "pope No case has an image.",
        ]


def test_plots_draw_their_own_numbers_when_opened(opened):
    stored = mechdx.read_result(ROOT / "tests" / "stored" / "result-v2")
    report = made.report(results={"causal_trace": made.result(), "other": made.result(2.0), "pictures": stored})
    for result in report.results["other"], stored:
        del result.views[1:]
    with opened(reports.page(report), width=375) as page:
        resolve_options(page)
        assert page.locator(".js-plotly-plot").count() == page.locator("#finding-1 .hm image").count() == 1
        page.locator("#finding-2 > summary").focus()
        page.keyboard.press("Enter")
        expect(page.locator("#finding-2 .scatterlayer .trace")).to_have_count(3)
        open_everything(page)
        assert page.locator(".js-plotly-plot").count() == 2 + sum(
            len(result.views) for result in report.results.values()
        )
        assert page.locator(".imagelayer image").count() > 0
        for place, scale in (("#finding-1", 1), (".step:has(code:text-is('other'))", 2)):
            drawn = page.locator(f"{place} .js-plotly-plot").first.evaluate(
                "plot => plot.calcdata[0][0].z.map(row => Array.from(row))"
            )
            assert drawn == made.result(scale).arrays.effect.values.tolist()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_filters_and_pages_agree_with_pandas(opened):
    report = made.report(300, results={})
    table = report.cases.astype({"reply": object})
    table.loc[3, "reply"] = long = "start " + "filler " * 200 + "needle (a+b) " + "filler " * 200 + "end"
    with opened(reports.page(replace(report, cases=table))) as page:
        page.get_by_role("link", name="Cases 300").click()
        place = page.locator("#cases")

        def shows(rows):
            expect(place.locator("output")).to_contain_text(f" of {len(rows)} ")
            assert ids(place) == rows.id.tolist()[:10]

        shows(table)
        place.get_by_role("button", name="Next").click()
        assert ids(place) == table.id.tolist()[10:20]
        place.locator("[name=label]").select_option("pass (200)")
        shows(kept := table[table.label == "pass"])
        place.locator("[name=half]").select_option("discovery (150)")
        shows(kept := kept[kept.half == "discovery"])
        place.locator("[name=field]").select_option("topic")
        place.locator("[name=is]").select_option("units (100)")
        shows(kept := kept[kept["meta.topic"] == "units"])
        place.get_by_label("Search").fill("WHAT IS 1")
        shows(kept := kept[kept.prompt.str.startswith("What is 1")])
        place.locator("[name=field]").select_option("serial")
        place.locator("[name=contains]").fill(str(10**17 + 104))
        shows(table[table.id == "c104"])
        place.get_by_label("Search").fill(".*")
        expect(place.locator("output")).to_have_text("No match in 300 cases")

        place = page.locator("#finding-1")
        place.get_by_text("The cases behind it (104)").click()
        shows(table.set_index("id", drop=False).loc[report.findings[0].cases])
        place.get_by_label("Search").fill("needle (a+b)")
        assert ids(place) == ["c3"] and place.locator("mark").all_text_contents() == ["needle (a+b)"]
        assert long not in place.text_content()
        place.get_by_role("button", name="Show all").click()
        assert long in place.text_content()

        open_everything(page)
        fixed, broken = page.locator("#remedy-1 .cases").all()
        assert (ids(fixed), ids(broken)) == (report.remedy.fixed, report.remedy.broken)


def hostile():
    report, text = made.report(12), HOSTILE
    table = report.cases.astype(object).assign(reply=text, **{f"meta.{text}": text, "meta.__proto__": "x"})
    table.loc[:, "prompt"] = "a lone \ud83d"
    bars = [made.bar(text, text, 0.5)]
    texts = dict.fromkeys(("headline", "evidence", "sureness", "analyzer", "bars_label"), text)
    result = replace(made.result(label="<a href='x'>b</a>"), finding=text, caveats=[text, "\ud83d\x00"])
    return replace(
        report,
        verdict=text,
        cases=table,
        findings=[replace(report.findings[0], **texts, bars=bars, also=[text], plot=[text, None])],
        remedies=[replace(report.remedy, name=text, text=text, control=text)],
        groups=[Group(name=text, cases=["c0"])],
        plan=DiagnosisPlan(
            budget=text, steps=[PlanStep(key=text, question=text, cases=1, calls=1)], not_run={text: text}
        ),
        results={text: replace(result, views=result.views[:1])},
        caveats=[text],
        about={"model": {"name": text}},
    )


def check_text_stays_text(page):
    assert page.locator("img, iframe, .plot a[*|href]").count() == page.locator("b:text-is('bold')").count() == 0
    assert page.locator(".verdict").text_content() == HOSTILE.replace("`", "")
    assert page.locator(".verdict code").text_content() == "<b>bold</b>"
    assert page.locator("#cases .case dt:text-is('reply') + dd").all_text_contents() == [HOSTILE] * 10
    assert "<a href='x'>b</a>" in page.locator("#finding-1 g.xtick").first.text_content()


def test_text_stays_text_even_without_the_policy(opened):
    html, found = re.subn(r'<meta http-equiv="Content-Security-Policy".*', "", reports.page(hostile()))
    assert found == 1
    with opened(html) as page:
        open_everything(page)
        check_text_stays_text(page)


def test_inline_it_keeps_to_its_frame(opened):
    outputs = hostile()._repr_html_() + reports.inline(made.report(results={}))
    with opened("<!doctype html><meta charset=utf-8><h1>Notebook</h1><div></div>") as page:
        before = page.locator("h1").evaluate("element => getComputedStyle(element).font")
        page.locator("div").evaluate("(cell, html) => { cell.innerHTML = html }", outputs)
        first, second = (iframe.element_handle().content_frame() for iframe in page.locator("iframe").all())
        first.locator("#finding-1 [data-state=ready]").wait_for()
        first.locator("#cases details").evaluate("element => element.open = true")
        first.locator("#cases [data-state=ready]").wait_for()
        check_text_stays_text(first)
        assert page.locator("[id], style, img").count() == 0
        assert page.locator("h1").evaluate("element => getComputedStyle(element).font") == before
        assert first.evaluate("origin") == "null"
        second.get_by_role("link", name="Cases 60").click()
        expect(second.locator("#cases .case")).to_have_count(10)
        height = second.evaluate("Math.ceil(document.documentElement.getBoundingClientRect().height)")
        expect(page.locator("iframe").last).to_have_css("height", f"{height + 2}px")


@pytest.mark.parametrize(
    ("status", "title"),
    [
        ("nothing_confirmed", "Nothing was confirmed"),
        ("too_few", "Too few cases to confirm anything"),
        ("all_failed", "Every case failed"),
    ],
)
def test_without_a_cause_it_says_so_and_counts_the_groups(opened, status, title):
    report = made.report(status=status, remedies=[], results={})
    report.findings = report.findings[1:] if status == "nothing_confirmed" else []
    with opened(reports.page(report), javascript=False) as page:
        header = page.locator("header").inner_text()
        assert page.locator("h1").inner_text() == title
        assert "18 of 20: One too high" in header and "No cause was confirmed" in header and "Typos" not in header
        assert "What is 3 + 3?" in page.locator(".group").first.text_content()
        assert page.locator(".example").first.is_visible() == (status != "nothing_confirmed")


def test_a_figure_that_fails_leaves_the_page():
    result = made.result()
    result.views[0] = replace(result.views[0], value="absent")
    html = reports.page(made.report(results={"causal_trace": result}))
    assert html.count("This plot could not be drawn") == 2  # under its finding and under its step
    assert html.count('id="pack-figure-') == html.count('id="pack-plotly"') == 1


def test_a_notebook_is_kept_small(monkeypatch):
    def replies(html):
        data = json.loads(gzip.decompress(base64.b64decode(re.search(r'id="pack-cases">([\w+/=]+)', html)[1])))
        return dict(data["columns"])["reply"]

    report = made.report(results={})
    assert len(reports.inline(report)) < 60_000  # no Plotly without a plot
    report.cases["reply"] = [random.Random(at).randbytes(4000).hex() for at in range(60)]
    monkeypatch.setattr(reports, "MOST_INLINE", 100_000)
    assert replies(reports.page(report)) == report.cases.reply.tolist()
    assert all("7,000 characters left out" in text for text in replies(reports.inline(report)))


def test_a_share_is_never_rounded_to_all_or_none():
    shares = [wording.share(value) for value in (0, 0.001, 0.5, 0.999, 1, None, float("nan"))]
    assert shares == ["0%", "<1%", "50%", ">99%", "100%", "not measured", "not measured"]


def test_a_real_diagnosis_opens_into_the_cases_that_were_planted(opened):
    cases = [
        mechdx.Case(f"What is {at} + 1?", id=f"c{at}", expected=str(at + 1), meta={"shelf": "ab"[at % 4 == 0]})
        for at in range(120)
    ]
    stored = [replace(case, observed=HOSTILE if at % 4 == 0 else case.expected) for at, case in enumerate(cases)]
    with opened(reports.page(mechdx.diagnose(None, stored, progress=False))) as page:
        assert "shelf" in page.locator(".answers b").first.inner_text()
        place = page.locator("#finding-1")
        place.get_by_text("The cases behind it (30)").click()
        expect(place.locator(".case")).to_have_count(10)
        assert all(int(case_id[1:]) % 4 == 0 for case_id in ids(place))
        assert place.locator("dt:text-is('reply') + dd").all_text_contents() == [HOSTILE] * 10
