"""The interactive views in Chromium. Every visit ends with a check for console errors and requests."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect

import mechdx
from tests.support import browser, pages, tiny_stacks
from tests.support.helpers import analyze


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@contextmanager
def opened(chromium, path, **options):
    with browser.visit(chromium, path, **options) as seen:
        yield seen.page
    assert (seen.errors, seen.requests) == ([], [])


def test_a_stored_graph_shows_a_nodes_edges_and_examples_as_text(chromium, tmp_path):
    words = [f"{pages.HOSTILE}{index}" for index in range(4)]
    made = pages.graph(6, 30, words, label=lambda layer, index: f"{index}{pages.HOSTILE}", title=pages.HOSTILE)
    arrays = made.arrays
    with opened(chromium, mechdx.read_result(made.save(tmp_path)).save_html(tmp_path / "page.html")) as page:
        frame = page.frame_locator("iframe")
        expect(frame.locator("h1")).to_have_text(pages.HOSTILE)
        frame.locator(".node[aria-label^='1003']").click()
        node = 4 + 3
        expect(frame.locator(".details h2")).to_contain_text(f"1003{pages.HOSTILE}")
        for side, here, there in [("inputs", "edge_to", "edge_from"), ("outputs", "edge_from", "edge_to")]:
            edges = arrays.isel(edge=arrays[here] == node)
            edges = edges.sortby(-abs(edges["weight"])).isel(edge=slice(6))
            shown = frame.locator(f".{side} .number").all_inner_texts()
            assert shown and [float(text.replace("−", "-")) for text in shown] == pytest.approx(edges["weight"], 0.05)
            names = frame.locator(f".{side} .name").all_text_contents()
            labels = arrays["node_label"].values[edges[there]]
            assert all(label in name for label, name in zip(labels, names, strict=True))
        expect(frame.locator(".graph path")).to_have_count(
            int(((arrays.edge_to == node) | (arrays.edge_from == node)).sum())
        )
        assert frame.locator(".passage").all_text_contents() == ["".join(words), "".join(words[:2])]
        assert frame.locator("img").count() == page.locator("img").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
def test_200_nodes_do_not_overlap_and_the_keyboard_reaches_each(chromium, tmp_path, width):
    made = pages.graph()
    with opened(chromium, made.plot().write_html(tmp_path / "graph.html"), width=width) as page:
        nodes = page.locator(".node")
        expect(nodes).to_have_count(214)
        expect(page.locator(".graph path")).to_have_count(120)
        assert fits(page, width)
        boxes = nodes.evaluate_all("nodes => nodes.map(node => node.getBoundingClientRect().toJSON())")
        for a, b in combinations(boxes, 2):
            assert (
                a["right"] <= b["left"]
                or b["right"] <= a["left"]
                or abs(a["y"] - b["y"]) >= min(a["height"], b["height"])
            )

        for key in ["Tab", "Tab", "Tab"]:
            page.keyboard.press(key)
        expect(page.locator(".node.answer")).to_be_focused()
        for key in ["End", "ArrowUp", "ArrowLeft", "Enter"]:
            page.keyboard.press(key)
        name = page.locator(".node[aria-pressed=true]").get_attribute("aria-label")
        expect(page.locator(".details h2")).to_have_text(name)
        assert name.startswith("0.")
        page.keyboard.press("Escape")
        strongest = np.where(
            made.arrays["node_kind"].isin(["neuron", "error"]), abs(made.arrays["node_effect"]), 0
        ).argmax()
        expect(page.locator(".details .name").first).to_contain_text(made.arrays["node_label"].values[strongest])

        page.get_by_label("Find a node").press_sequentially(".1199")
        page.keyboard.press("Enter")
        expect(page.locator(".details h2")).to_contain_text("11.1199")
        page.get_by_label("Edges").fill("3000")
        expect(page.locator(".graph path")).to_have_count(3000)


def fits(frame, width):
    return frame.locator("html").evaluate("page => page.scrollWidth") <= width


def shown_weights(frame, side):
    labels = frame.locator(f".{side} .tokens button").evaluate_all("all => all.map(one => one.ariaLabel)")
    return [float(label.rpartition(" ")[2].rstrip("%")) / 100 for label in labels]


@pytest.mark.slow
def test_the_attention_browser_gives_each_heads_weights_to_the_mouse_and_the_keys(chromium, model, tmp_path):
    prompts = [f"Tom {pages.HOSTILE}\n\u202e", "When Mary and John went to"]
    made = analyze("attention", model, prompts, layers=[1, 3], keep_patterns=True)
    pattern = made.arrays["pattern"]
    stored = mechdx.read_result(made.save(tmp_path))
    del stored.views[:-1]

    with opened(chromium, stored.save_html(tmp_path / "page.html"), width=390) as page:
        frame = page.frame_locator("iframe")
        expect(frame.locator(".outgoing .tokens")).to_contain_text(f"Tom {pages.HOSTILE}↵")
        assert frame.locator("img").count() == 0 and frame.locator(".heads canvas").count() == 8 and fits(frame, 390)
        frame.get_by_label("Prompt").select_option(index=1)
        frame.get_by_label("Head 1.2").click()
        frame.locator(".outgoing .tokens button").nth(3).hover()
        weights = pattern.sel(case="1", layer=1, head=2)[:6, :6]
        assert shown_weights(frame, "outgoing") == pytest.approx(weights[3].values, abs=1e-3)
        assert shown_weights(frame, "incoming") == pytest.approx(weights[:, 3].values, abs=1e-3)

        for key in ["ArrowDown", "ArrowLeft", "Tab", "ArrowRight"]:
            page.keyboard.press(key)
        expect(frame.locator("h2")).to_have_text("Head 3.1")
        assert shown_weights(frame, "outgoing") == pytest.approx(
            pattern.sel(case="1", layer=3, head=1)[4, :6].values, abs=1e-3
        )


@pytest.mark.slow
def test_the_browser_of_cross_attention_has_a_token_and_a_key_of_its_own(chromium, tmp_path):
    t5, *_ = tiny_stacks.loaded(tiny_stacks.t5)
    made = analyze("attention", t5, [mechdx.Case(tiny_stacks.TEXTS[0], response="Tom and Mary")], keep_patterns=True)
    weights = made.arrays["cross_pattern"].sel(case="0", layer=1, head=2).values
    made.views[:] = [view for view in made.views if view.name == "cross_browser"]
    with opened(chromium, made.save_html(tmp_path / "page.html")) as page:
        frame = page.frame_locator("iframe")
        frame.get_by_label("Head 1.2").click()
        frame.locator(".incoming .tokens button").nth(1).focus()
        frame.locator(".outgoing .tokens button").nth(4).focus()
        expect(frame.locator(".incoming h3")).to_contain_text("France")
        assert shown_weights(frame, "outgoing") == pytest.approx(weights[1], abs=1e-3)
        assert shown_weights(frame, "incoming") == pytest.approx(weights[:, 4], abs=1e-3)


@pytest.mark.slow
def test_top_examples_show_each_units_passages_as_text(chromium, model, tmp_path):
    corpus = [
        {"text": f"{word} <b>&lt;</b>", "id": pages.HOSTILE + word, "kind": pages.HOSTILE + word[0]}
        for word in ("Tom", "Mary")
    ]
    made = analyze("top_examples", model, corpus, sites=["neurons.1.2", "neurons.2.3"], by="kind")
    with opened(chromium, mechdx.read_result(made.save(tmp_path)).save_html(tmp_path / "page.html"), width=390) as page:
        frame = page.frame_locator("iframe")
        frame.get_by_label("Unit").press("ArrowDown")
        rows = made.table[made.table["site"] == "neurons.2.3"]
        expect(frame.locator(".passage")).to_have_text(rows["text"].tolist())
        assert float(frame.locator(".passages b").first.inner_text()) == pytest.approx(rows["activation"].max(), 1e-2)
        expect(frame.locator(".passages li").first).to_contain_text(rows["id"].iloc[0])
        assert frame.locator(".histogram").count() == 2 and frame.locator(".bars li").count() == 10
        assert frame.locator("img, .passage b").count() == page.locator("img").count() == 0 and fits(frame, 390)


def test_a_page_names_a_local_model_without_its_folder():
    made = pages.graph(3, 5)
    made.views[0] = replace(made.views[0], subtitle="/home/ann/secret/model · 1 case")
    assert "…/model" in made.plot().to_html() and "secret" not in made.plot().to_html(full_html=False)


def test_an_edge_to_no_node_is_refused():
    made = pages.graph(3, 5)
    made.arrays["edge_to"][0] = 99
    with pytest.raises(mechdx.MechdxError, match="not among its 17"):
        made.plot()
