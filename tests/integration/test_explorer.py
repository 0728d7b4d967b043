"""The graph explorer in Chromium. Every visit ends with a check for console errors and requests."""

from contextlib import contextmanager
from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect

import mechdx
from tests.support import browser, pages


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
        assert page.evaluate("document.documentElement.scrollWidth") <= width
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


def test_an_edge_to_no_node_is_refused():
    made = pages.graph(3, 5)
    made.arrays["edge_to"][0] = 99
    with pytest.raises(mechdx.MechdxError, match="not among its 17"):
        made.plot()
