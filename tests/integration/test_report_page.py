"""The pages of a report and of a comparison, in headless Chromium."""

import base64
import csv
import gzip
import io
import json
import random
import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import mechdx
from mechdx.agents.rendering import trajectory_of
from mechdx.core.files import as_csv
from mechdx.diagnosis import case_pictures
from mechdx.diagnosis.page import html as reports
from mechdx.diagnosis.records import DiagnosisPlan, Group, PlanStep
from mechdx.results import html as results
from mechdx.views import documents, wording
from tests.support import browser as browsers
from tests.support import logs
from tests.support import reports as made
from tests.support.logs import HOSTILE
from tests.support.paths import SHARED, STORED

TAU = SHARED / "failures" / "tau_airline.json.gz"


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def tab(browser, folder):
    """One tab serves all the tests, since opening one takes longer than most of them."""
    with browsers.visit(browser, "about:blank", allowed=folder.as_uri(), touch=True) as seen:
        yield seen


@pytest.fixture
def opened(tab, folder):
    """Every visit must end without a console error or a request."""

    @contextmanager
    def opened(html, address="", width=1280, height=800):
        (path := folder / f"{len(list(folder.iterdir()))}.html").write_bytes(html.encode())
        tab.errors.clear()
        tab.requests.clear()
        tab.page.set_viewport_size({"width": width, "height": height})
        tab.page.goto(path.as_uri() + address)
        yield tab.page
        assert (tab.errors, tab.requests) == ([], [])

    return opened


def without_plots(report):
    """Loading Plotly takes most of a visit's time, so only the tests of plots have any."""
    return reports.page(replace(report, results={}))


def settled(page):
    page.locator("[data-state=busy]").first.wait_for(state="detached")
    assert page.locator("[data-state=failed]").all_text_contents() == []


def open_everything(page):
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    page.locator("[data-figure]:not([data-state])").first.wait_for(state="detached")
    settled(page)


def ids(page):
    return page.locator(".case .id").all_text_contents()


def shows(page, expected):
    """Wait until the browser lists these ids, of which it draws the first ten."""
    expect(page.locator(".tools output")).to_contain_text(f" of {len(expected):,} ")
    assert ids(page) == list(expected)[:10]


def notes(place):
    return place.locator(".note").evaluate_all("notes => notes.map(note => note.dataset.note)")


def fits(page, width):
    return page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_browser_helper_sees_errors_and_requests(opened, tab, folder):
    other = folder.parent / "other.png"
    with opened(f"<img src='{other.as_uri()}'><script>console.error('said'); alert('hi'); no()</script>"):
        assert tab.requests == [other.as_uri()]
        assert {"said", "dialog: hi", "no is not defined"} <= set(tab.errors)
        tab.errors.clear()
        tab.requests.clear()


def test_the_first_screen_has_the_mistake_an_example_and_what_to_do(opened):
    report = made.demo()
    without_scripts = re.sub("<script.*?</script>|<noscript>.*?</noscript>", "", reports.page(report), flags=re.S)
    with opened(without_scripts, width=390, height=640) as page:
        assert page.title() == "mechdx: adder on False facts" and page.inner_text("h1") == "adder on False facts"
        assert page.inner_text("#mistake") == "The model repeats the false statement in its prompt."
        example = page.locator("header .example")
        asked, answered, right, _ = example.locator("p").all_inner_texts()
        at = int(re.fullmatch(r"Prompt Fact (\d+) is wrong-\1\. Fact \1 is", asked)[1])
        assert report.cases.label[at] == "fail"
        assert (answered, right) == (f"Model’s answer wrong-{at}", f"Right answer right-{at}")
        assert example.locator("mark").inner_text() == f"wrong-{at}"
        advice = page.locator("#advice")
        assert "Asking for the steps takes the share of right answers from 50% to 75%" in advice.inner_text()
        assert advice.bounding_box()["y"] + advice.bounding_box()["height"] < 640 and fits(page, 390)
        header = page.inner_text("header")
        assert "“6.1984” is neuron 1984 of layer 6" in header and "Does it vary?" in header and "Typos" not in header

        text = page.text_content("body")
        assert "Its three checks agree (2 checks; the largest relative difference is 2.0e-06)" in text
        assert set(re.findall(r"\w+_\w+", text)) == {"read_report"}, "no key of a check, a step or an analyzer"
        assert page.locator("pre").all_text_contents() == [
            "fixed = report.apply(model)",
            "fixed = report.remedies[1].apply(model)",
        ]
        assert page.locator("#finding-2 .tag").all_text_contents() == ["not confirmed", "intervention", "weakness"]
        for row, bar in zip(page.locator("#finding-1 .half .bar").all(), report.findings[0].bars, strict=True):
            track, fill, interval = row.evaluate(
                "row => ['.track', '.fill', '.interval'].map(name => row.querySelector(name).getBoundingClientRect())"
            )
            ends = (fill["right"], interval["left"], interval["right"])
            drawn = [(end - track["left"]) / track["width"] for end in ends]
            assert drawn == pytest.approx([bar["value"], bar["low"], bar["high"]], abs=0.005)


def test_a_finding_opens_into_its_cases_with_the_false_equation_marked(opened):
    report = mechdx.diagnose(None, logs.slips(), name=HOSTILE, progress=False)
    with opened(without_plots(report)) as page:
        assert page.text_content("h1") == f"Diagnosis of {HOSTILE}" and "calculator" in page.inner_text("#advice")
        assert re.fullmatch(r"\d+ \+ 7 = \d+", page.inner_text("header mark"))
        page.locator("#finding-1").get_by_role("link", name="See all the cases").click()
        shows(page, report.findings[0].cases)
        slips = [int(name[1:]) for name in ids(page)]
        assert page.locator(".case mark").all_text_contents() == [f"{n} + 7 = {n + 7 + logs.slip(n)}" for n in slips]
        assert notes(page.locator(".case")) == [f"the left side is {n + 7}" for n in slips]
        page.locator(".case .id").first.click()
        expect(page.locator(".tools output")).to_have_text("One case")
        assert page.text_content("[data-column=reply] > span") == logs.slips()[slips[0]].observed
        assert page.locator("img").count() == 0


def test_a_run_shows_every_step_and_is_searched_whole(opened):
    runs = logs.runs()
    report = mechdx.diagnose(None, runs, progress=False)
    with opened(without_plots(report), "#cases?show=finding-1") as page:
        shows(page, report.findings[0].cases)
        case = page.locator(".case").first
        assert case.locator(".turn").count() == 1, "only the marked step is drawn at first"
        assert case.locator("mark").inner_text().startswith("calls refund(")
        assert notes(case) == ["it has amount = 500 in place of 50"]
        case.get_by_role("button", name="Show all").click()
        messages = runs[int(ids(page)[0][1:])].trajectory["messages"]
        turns = case.locator(".turn").all_text_contents()
        assert len(turns) == len(messages)
        for turn, message in zip(turns, messages, strict=True):
            calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
            assert all(text.strip() in turn for text in (message["content"], *calls))

        page.locator("[name=show]").select_option(index=0)
        page.locator("[name=q]").fill("get_user_details")
        shows(page, [f"r{at}" for at in range(len(runs)) if at % 5])
        assert page.locator(".case").first.locator("mark.hit").count() == 2  # the call and its result
        assert page.locator("img").count() == 0


@pytest.mark.slow
@pytest.mark.skipif(not TAU.is_file(), reason="the logs of tau-bench are not here")
def test_the_runs_of_tau_bench_are_whole(opened):
    runs = mechdx.read_cases(TAU)
    tools = {run.id: [action.tool for _, action in trajectory_of(run).actions] for run in runs}
    with opened(without_plots(mechdx.diagnose(None, runs, progress=False)), "#cases?q=get_user_details") as page:
        assert page.inner_text("h1") == "Diagnosis of tau_airline"
        shows(page, [name for name, called in tools.items() if "get_user_details" in called])
        longest = max(runs, key=lambda run: len(tools[run.id]))
        page.goto(f"{page.url.partition('#')[0]}#cases?case={longest.id}")
        expect(page.locator(".turn")).to_have_count(len(trajectory_of(longest).steps))
        assert (
            re.findall(r"^calls (\w+)\(", "\n".join(page.locator(".said").all_text_contents()), re.M)
            == tools[longest.id]
        )


def test_filters_search_links_and_export_agree_with_pandas(opened):
    report = made.report(300)
    table = report.cases = report.cases.astype({"reply": object})
    table.loc[3, "reply"] = long = "start " + "filler " * 6000 + "needle (a+b) " + "filler " * 200 + "end"
    table.loc[[9, 15, 21], "reply"] = ['=HYPERLINK("x")', "It is 3.14,\n@home", "See c2 and the sums."]
    with opened(without_plots(report)) as page:

        def counts(name):
            return page.locator(f"[name='{name}'] option").all_text_contents()

        def found(text, rows):
            page.locator("[name=q]").fill(text)
            page.wait_for_function("text => new URLSearchParams(location.hash.slice(7)).get('q') === text", arg=text)
            assert ids(page) == rows

        page.get_by_role("link", name="Cases 300").click()
        shows(page, table.id)
        page.get_by_role("button", name="Next").click()
        expect(page.locator(".case .id")).to_have_text(table.id.tolist()[10:20])
        page.locator("[name='is.label']").select_option("fail (100)")
        shows(page, (failing := table[table.label == "fail"]).id)
        assert counts("is.half") == ["any (100)", "confirmation (50)", "discovery (50)"]
        page.locator("[name='is.half']").select_option("confirmation (50)")
        page.locator("[name=add]").select_option("topic")
        assert counts("is.meta.topic") == ["any (50)", "dates (0)", "sums (50)", "units (0)"]
        assert counts("is.label") == ["any (150)", "fail (50)", "pass (100)"]
        shows(page, (kept := failing[failing.half == "confirmation"]).id)

        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        rows = list(csv.reader(io.StringIO(download.value.path().read_bytes().decode("utf-8-sig"), newline="")))
        expected = list(csv.reader(io.StringIO(as_csv(kept).decode("utf-8-sig"), newline="")))
        margin = rows[0].index("margin")  # 3.0 is written 3
        assert [row[:margin] + row[margin + 1 :] for row in rows] == [r[:margin] + r[margin + 1 :] for r in expected]
        assert rows[0][6:8] == ["reply", "reply (part 2)"] and "".join(rows[1][6:8]) == long
        assert rows[2][6] == '\'=HYPERLINK("x")'
        page.context.grant_permissions(["clipboard-read"])
        page.get_by_role("button", name="Copy", exact=True).click()
        copied = page.evaluate("navigator.clipboard.readText()")
        assert list(csv.reader(io.StringIO(copied, newline=""), delimiter="\t")) == rows

        page.get_by_role("button", name="Copy link").click()
        link = page.evaluate("navigator.clipboard.readText()")
        page.go_back()
        shows(page, failing.id)
        assert page.input_value("[name='is.half']") == "any (100)"
        page.get_by_role("link", name="Clear").click()
        found("c2", ["c2", "c21"])  # the case with this id, and one that mentions it; not c20
        found("sums", ["c21"])  # not the hundred whose topic it is
        found("WHAT  IS 14", ["c14"])
        found("3", ["c3"])  # not 13, 30 or 3.14
        found(".*", [])
        found("needle (a+b)", ["c3"])
        assert page.locator(".case mark.hit").all_text_contents() == ["needle (a+b)"]
        assert long not in page.text_content(".case")
        page.get_by_role("button", name="Show all").click()
        assert long in page.text_content(".case")
        found("eedl", [])
        page.get_by_label("inside words too").check()
        shows(page, ["c3"])

        page.goto(link)
        page.reload()
        shows(page, kept.id)
        expect(page.locator(".case").first).to_be_in_viewport()
        page.goto(link.partition("#")[0] + f"#cases?has.meta.serial={10**17 + 104}")
        shows(page, ["c104"])


def test_a_case_that_a_remedy_broke_shows_both_replies(opened):
    report = made.report()
    (broken,) = report.remedy.broken
    report.remedy.replies = {broken: {"before": "It is 2.", "after": HOSTILE}}
    with opened(without_plots(report)) as page:
        page.locator("#remedy-1").get_by_role("link", name="Cases it broke").click()
        shows(page, [broken])
        assert page.locator(".side > div").all_text_contents() == ["Without the remedy pass", "With the remedy fail"]
        assert page.locator(".side dd").all_text_contents() == ["It is 2.", HOSTILE]
        page.go_back()
        expect(page.get_by_role("link", name="Cases it broke").first).to_be_in_viewport()


def test_a_comparison_has_the_same_browser_with_the_runs_side_by_side(opened, tmp_path):
    before, after = logs.slips(210, every=1000), logs.slips(210)
    names = ["monday", "<b>tuesday</b>"]
    changes = mechdx.compare(before, after, name="Sums", names=names, progress=False)
    stored = mechdx.read_result(changes.save(tmp_path / "changes"))
    stored.views.clear()
    with opened(results.page(stored)) as page:
        assert page.inner_text("h1") == "Sums: monday against <b>tuesday</b>"
        assert page.locator("header .label").all_text_contents() == ["Prompt", *names, "Right answer"]
        page.get_by_role("link", name="Broken cases").click()
        shows(page, changes.broken)
        case, at = page.locator(".case").first, int(changes.broken[0][1:])
        assert case.locator(".side b").all_text_contents() == names
        assert case.locator(".side dd").all_text_contents() == [before[at].observed, after[at].observed]
        assert case.locator("[data-column=reply_b] mark").count() == case.locator("mark").count() == 1
        left, right = (side.bounding_box() for side in case.locator(".side").all())
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"] and fits(page, 1280)
        assert not re.search(r"\w_[ab]\b", page.inner_text("body")) and page.locator("img").count() == 0

        page.locator("[name=show]").select_option(index=0)
        page.locator("[name=q]").fill(last := changes.table["id"].iloc[-1])
        shows(page, [last])
        page.set_viewport_size({"width": 390, "height": 800})
        assert fits(page, 390)


def test_on_a_phone_a_plot_fits_a_swipe_scrolls_and_keys_give_values(opened):
    report = made.report(12, results={"causal_trace": made.result(label="<a href='x'>b</a>")})
    with opened(reports.page(report), width=390) as page:
        settled(page)
        plot = page.locator("#finding-1 .plot")
        assert page.locator(".js-plotly-plot").count() == 1, "the others are drawn when they are opened"
        plot.scroll_into_view_if_needed()
        for part in (".hm image", ".colorbar"):
            box = plot.locator(part).bounding_box()
            assert 0 < box["x"] < box["x"] + box["width"] < 390
        assert fits(page, 390) and plot.locator("a").count() == 0

        plot.focus()
        readings = []
        for key in ("ArrowRight", "End", "ArrowDown", "ArrowLeft"):
            page.keyboard.press(key)
            readings.append(plot.locator("output").text_content())
        assert readings == [
            "layer 1 · position 0: <a href='x'>b</a> · effect 1.000",
            "layer 1 · position 2: John · effect 0.125",
            "layer 0 · position 2: John · effect -0.500",
            "layer 0 · position 1: and · effect 0.250",
        ]

        cells = plot.locator(".hm image").bounding_box()
        x, y = cells["x"] + cells["width"] / 2, cells["y"] + cells["height"] / 4
        page.touchscreen.tap(x, y)
        expect(plot.locator("output")).to_have_text("layer 1 · position 1: and · effect 0.000")
        ranges = "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]"
        axes, top = plot.locator(".js-plotly-plot").evaluate(ranges), page.evaluate("scrollY")
        browsers.swipe(page, x, y, 20, 120)
        page.wait_for_function("top => scrollY < top - 50", arg=top)
        assert plot.locator(".js-plotly-plot").evaluate(ranges) == axes


@pytest.mark.slow
def test_every_plot_of_stored_results_is_drawn_and_fits(opened):
    stored = mechdx.read_result(STORED / "result-v2")
    report = made.report(results={"causal_trace": made.result(), "other": made.result(2.0), "pictures": stored})
    with opened(reports.page(report), width=390) as page:
        open_everything(page)
        views = [view for result in report.results.values() for view in result.views if not view.is_page]
        assert page.locator(".js-plotly-plot").count() == 2 + len(views)
        assert page.locator(".imagelayer image").count() > 0 and fits(page, 390)
        for place, scale in (("#finding-1", 1), ("[data-key=other]", 2)):
            drawn = page.locator(f"{place} .js-plotly-plot").first.evaluate(
                "plot => plot.calcdata[0][0].z.map(row => Array.from(row))"
            )
            assert drawn == made.result(scale).arrays.effect.values.tolist()
    with opened(results.page(made.result(label=HOSTILE)), width=390) as page:
        page.locator(".hm image").wait_for()
        page.locator(".plot").first.press("ArrowRight")
        expect(page.locator(".readout").first).to_contain_text("<img src=x")
        assert fits(page, 390) and page.locator("img").count() == 0


@pytest.mark.parametrize("name", ["report-v1", "report-v2", "report-v3"])
def test_a_stored_report_draws_whole(opened, name):
    report = mechdx.read_report(STORED / name)
    with opened(without_plots(report), "#cases?show=finding-1") as page:
        shows(page, report.findings[0].cases)
        first = report.cases.set_index("id").loc[report.findings[0].cases[0]]
        assert page.locator("[data-column=reply] > span").first.text_content() == first.reply
        assert page.locator(".case mark").count() == (10 if name == "report-v3" else 0)
        assert page.locator(".finding").count() == len(report.findings) and page.locator("header .example").is_visible()


def hostile():
    report, text = made.report(12), HOSTILE
    table = report.cases.astype(object).assign(reply=text, **{f"meta.{text}": text, "meta.__proto__": "x"})
    table.loc[:, "prompt"] = "a lone \ud83d"
    table.loc[0, "id"] = text
    spans = {text: [{"column": "reply", "start": 3, "stop": 12, "note": text}]}
    bars = [made.bar(text, text, 0.5)]
    texts = dict.fromkeys(("headline", "evidence", "sureness", "analyzer", "bars_label"), text)
    result = replace(made.result(), finding=text, caveats=[text, "\ud83d\x00"], views=[])
    return replace(
        report,
        verdict=text,
        cases=table,
        findings=[
            replace(report.findings[0], **texts, bars=bars, also=[text], cases=[text], spans=spans, plot=[text, None])
        ],
        remedies=[replace(report.remedy, name=text, text=text, control=text)],
        groups=[Group(name=text, cases=[text])],
        plan=DiagnosisPlan(
            budget=text, steps=[PlanStep(key=text, question=text, cases=1, calls=1)], not_run={text: text}
        ),
        results={text: result},
        caveats=[text],
        about={"model": {"name": text}, "evaluation": text, "checks": [text]},
    )


def check_text_stays_text(page):
    assert page.locator("img, iframe").count() == page.locator("b:text-is('bold')").count() == 0
    assert page.locator(".verdict").text_content() == HOSTILE.replace("`", "")
    assert page.locator(".verdict code").text_content() == "<b>bold</b>"
    assert page.locator("[data-column=reply] > span").all_text_contents() == [HOSTILE] * 10
    page.locator("header .example a").first.click()
    expect(page.locator(".case .id")).to_have_count(1)
    assert ids(page) == notes(page.locator(".case")) == [HOSTILE]


def test_text_stays_text_even_without_the_policy(opened):
    html, found = re.subn(r'<meta http-equiv="Content-Security-Policy".*', "", reports.page(hostile()))
    assert found == 1
    with opened(html) as page:
        open_everything(page)
        check_text_stays_text(page)


def test_inline_it_keeps_to_its_frame(opened):
    with opened("<!doctype html><meta charset=utf-8><h1>Notebook</h1><div></div>") as page:
        before = page.locator("h1").evaluate("element => getComputedStyle(element).font")
        page.locator("div").evaluate("(cell, html) => { cell.innerHTML = html }", hostile()._repr_html_())
        frame = page.locator("iframe").element_handle().content_frame()
        frame.locator("#browser[data-state=ready]").wait_for()
        check_text_stays_text(frame)
        assert page.locator("[id], style, img").count() == 0 and "#" not in page.url
        assert page.locator("h1").evaluate("element => getComputedStyle(element).font") == before
        assert frame.evaluate("origin") == "null"
        frame.get_by_role("button", name="Copy", exact=True).click()
        expect(frame.locator(".tools [role=status]")).to_have_text("Copied 1 case.")
        height = frame.evaluate("Math.ceil(document.documentElement.getBoundingClientRect().height)")
        expect(page.locator("iframe")).to_have_css("height", f"{height + 2}px")


@pytest.mark.parametrize(
    ("status", "advice"),
    [("nothing_confirmed", "idea of your own"), ("too_few", "collect more cases"), ("all_failed", "the grading")],
)
def test_without_a_cause_it_says_so_and_counts_the_groups(status, advice):
    report = made.report(status=status, remedies=[])
    report.findings = report.findings[1:] if status == "nothing_confirmed" else []
    header = without_plots(report).partition("<header>")[2].partition("</header>")[0]
    assert "18 of 20: One too high" in header and "No cause of the failures was confirmed" in header
    assert "What is 3 + 3?" in header and advice in header and "Typos" not in header


def test_a_figure_that_fails_leaves_the_page():
    result = made.result()
    result.views[0] = replace(result.views[0], value="absent")
    html = reports.page(made.report(results={"causal_trace": result}))
    assert html.count("This plot could not be drawn") == 2  # under its finding and under its step
    assert html.count('id="pack-figure-') == html.count('id="pack-plotly"') == 1


def test_a_notebook_is_kept_small_and_its_marks_stay_in_place(monkeypatch):
    def unpacked(html):
        data = json.loads(gzip.decompress(base64.b64decode(re.search(r'id="pack-cases">([\w+/=]+)', html)[1])))
        replies, spans = dict(data["columns"])["reply"], data["selections"][0]["spans"]["0"]
        return replies, [replies[0][span["start"] : span["stop"]] for span in spans]

    report = made.report(results={})
    assert len(reports.inline(report)) < 90_000  # no Plotly without a plot
    whole = report.cases["reply"] = [random.Random(at).randbytes(4000).hex() for at in range(60)]
    spans = [{"column": "reply", "start": at, "stop": at + 9, "note": ""} for at in (10, 4000, 7900)]
    report.findings[0].spans = {"c0": spans}
    first, middle, last = (whole[0][span["start"] : span["stop"]] for span in spans)
    monkeypatch.setattr(documents, "MOST_INLINE", 100_000)
    assert unpacked(reports.page(report)) == (whole, [first, middle, last])
    replies, marked = unpacked(reports.inline(report))
    assert all("7,000 characters left out" in text for text in replies) and marked == [first, "", last]


def test_a_share_is_never_rounded_to_all_or_none():
    shares = [wording.share(value) for value in (0, 0.001, 0.5, 0.999, 1, None, float("nan"))]
    assert shares == ["0%", "0.1%", "50%", "99.9%", "100%", "not measured", "not measured"]


def photographed(folder):
    """Cases that fail on a red photo. One has a second image, and the last one's file is missing."""
    for colour in ("red", "blue"):
        Image.new("RGB", (1200, 800), colour).save(folder / f"{colour}.jpg", comment="my address")
    cases = [
        mechdx.Case(f"Is there thing {at}?", "no", observed=("yes", "no")[at % 2], id=f"c{at}", image=folder / name)
        for at, name in enumerate(["red.jpg", "blue.jpg"] * 20)
    ]
    both = [folder / "blue.jpg", Image.new("RGB", (100, 100), "lime")]
    return [*cases[:-3], replace(cases[-3], image=both), cases[-2], replace(cases[-1], image=folder / "gone.jpg")]


def drawn(picture):
    """The size at which the browser has decoded a picture, and the strongest channel at its left and right edge."""
    jpeg = base64.b64decode(picture.get_attribute("src").removeprefix("data:image/jpeg;base64,"))
    assert b"my address" not in jpeg
    edges = np.asarray(Image.open(io.BytesIO(jpeg)))[5, [0, -1]]
    size = picture.evaluate("image => image.decode().then(() => [image.naturalWidth, image.naturalHeight])")
    return size, "".join("rgb"[channel] for channel in edges.argmax(1))


def test_a_stored_report_shows_each_cases_own_images(opened, tmp_path):
    mechdx.diagnose(None, photographed(tmp_path), progress=False).save(tmp_path / "report")
    (tmp_path / "red.jpg").unlink()
    report = mechdx.read_report(tmp_path / "report")
    with opened(without_plots(report), width=390) as page:
        assert drawn(page.locator("header .picture")) == ([256, 171], "rr")
        for name, expected in {"c1": ([256, 171], "bb"), "c37": ([364, 171], "bg"), "c39": None}.items():
            page.evaluate(f"location.hash = 'cases?case={name}'")
            expect(page.locator(".case .id")).to_have_text([name])
            assert [drawn(one) for one in page.locator(".case .picture").all()] == ([expected] if expected else [])
            assert fits(page, 390)
        assert page.inner_text("[data-column=media]") == "gone.jpg"
    report.pictures.clear()
    assert "base64,/9j/" not in without_plots(report)


def test_a_stored_comparison_shows_them_too(opened, tmp_path):
    before = photographed(tmp_path)
    mechdx.compare(before, [replace(case, observed="no") for case in before]).save(tmp_path / "compared")
    mechdx.read_result(tmp_path / "compared").save_html(tmp_path / "page.html")
    with opened((tmp_path / "page.html").read_text(), "#cases?case=c2") as page:
        assert drawn(page.locator(".case .picture")) == ([256, 171], "rr")


def test_failures_get_the_pictures_that_there_is_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr(case_pictures, "MOST_CASES", 21)
    report = mechdx.diagnose(None, photographed(tmp_path), progress=False)
    assert list(report.pictures) == [*(f"c{at}" for at in range(0, 40, 2)), "c1"]
    monkeypatch.setattr(documents, "MOST_INLINE", 2 * len(report.pictures["c0"]))
    pack = re.search(r'id="pack-cases">([\w+/=]+)', reports.inline(report))[1]
    assert json.loads(gzip.decompress(base64.b64decode(pack)))["pictures"] == [
        [report.pictures["c0"], [*range(0, 40, 2)]]
    ]
