"""The HTML pages, in a real browser."""

from dataclasses import replace

import pytest

from moe_runner import replay, sweep
from moe_runner.reports.page import render_comparison_page, render_run_page, render_sweep_page, write_page
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace

SCRIPT_INJECTION = "</script><img src=x onerror=alert(1)>"
LINK_INJECTION = '<a href="#x"><!--<script>é'
DATA_SELECTOR = ".barlayer .point path, .heatmaplayer image, .scatterlayer .js-line, .scatterlayer .point"


@pytest.fixture
def load_html(page, tmp_path):
    """Load HTML into `page`, and check that each chart renders without errors, requests or injection."""
    path = tmp_path / "page.html"
    console_messages, exceptions, requests = [], [], []
    page.on("console", lambda message: console_messages.append(message))
    page.on("pageerror", lambda error: exceptions.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def load_and_check(html, chart_count):
        write_page(html, path)
        page.goto(path.as_uri())
        page.wait_for_selector(f"body[data-rendered-charts='{chart_count}']")
        for chart in page.locator(".chart").all():
            assert chart.locator(DATA_SELECTOR).count() > 0
        assert [message.text for message in console_messages if message.type == "error"] == []
        assert exceptions == []
        assert [url for url in requests if not url.startswith((path.as_uri(), "data:", "blob:"))] == []
        assert page.locator("img, a").count() == 0

    return load_and_check


def test_run_page_shows_findings_charts_and_assumptions(page, load_html):
    run = replay(make_tiny_trace(), replace(TINY_MODEL, name=SCRIPT_INJECTION), ep=4, execute=0)
    load_html(render_run_page(run), chart_count=6)
    assert page.locator("h1").inner_text().startswith(SCRIPT_INJECTION)
    assert page.locator(".findings li").all_inner_texts() == run.findings()
    assert {"prefill tokens", "decode time"} < set(page.locator(".legendtext").all_text_contents())
    body_text = page.locator("body").inner_text()
    assert run.summary["model_error"] in body_text
    assert "and not attention or dense layers" in body_text


def test_comparison_page_has_a_column_for_each_run(page, load_html, tmp_path):
    names = {ep: f"{LINK_INJECTION}{ep}" for ep in (2, 4)}
    runs = [
        replay(make_tiny_trace(), TINY_MODEL, ep=ep, execute=0, out=tmp_path / name)
        for ep, name in names.items()
    ]
    load_html(render_comparison_page(runs), chart_count=3)
    assert page.locator("th").all_inner_texts() == ["", names[2], names[4]]
    assert names[2] in page.locator(".legendtext").all_text_contents()
    assert page.locator("tbody tr").first.locator("td").all_inner_texts() == ["ep", "2", "4"]


def test_sweep_page_plots_feasible_points_and_warns_of_infeasible_points(page, load_html):
    frame = sweep(make_tiny_trace(), model=TINY_MODEL, ep=[1, 2, 3, 4], quant=["w8a8", "bf16"])
    load_html(render_sweep_page(frame), chart_count=10)
    assert page.locator(".chart").first.locator(".scatterlayer .point").count() == 6
    assert "EP3" in page.locator(".warnings").inner_text()


def test_notebook_summary_lists_findings_and_escapes_names():
    run = replay(make_tiny_trace(), replace(TINY_MODEL, name=SCRIPT_INJECTION), ep=4, execute=0)
    html = run._repr_html_()
    assert "<img" not in html
    for finding in run.findings():
        assert finding.replace("'", "&#39;") in html


def test_phase_labels_are_escaped_and_do_not_overflow(page, load_html):
    trace = make_tiny_trace(phases=("<b>C++</b>%{x}", SCRIPT_INJECTION + "W" * 900))
    load_html(render_run_page(replay(trace, TINY_MODEL, ep=4, execute=0)), chart_count=6)
    assert "<b>C++</b>%{x} tokens" in page.locator(".legendtext").all_text_contents()
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
    assert page.locator(".chart").first.locator(".nsewdrag").bounding_box()["width"] > 600
