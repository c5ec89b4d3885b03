import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from engine_bridge.protocol.errors import BadInput
from recipes.reports.content.results import result_report
from recipes.reports.document import Column, Command, Plot, Report, Section, Series, Table
from recipes.reports.render import markdown
from recipes.reports.render.page import render_html
from recipes.reports.render.palette import COLOURS
from tests.recipes.reports.screen import terminal
from tests.recipes.shortcuts import closed, inject, simulate

HOSTILE = '<script>"x"</script> [red]a|b[/] **c** `d` [e](f) \x1b[2J @team #12'
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
NO_SLOWER = [{"metric": "injected_ttft_p50_ms", "expect": "no_worse"}]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def as_github_shows(report):
    return Page(MarkdownIt("commonmark").enable("table").render(markdown.render_markdown(report)))


@pytest.fixture(scope="module")
def noisy():
    arms = {"whole": {}, "pieces": {"chunk": 128}}
    cell = inject(2, 1024, name="long", background_prompt_tokens=16, count=2)
    return simulate(cell, arms=arms, criteria=NO_SLOWER, repeats=3, cost={"noise": 0.01})


@pytest.fixture(scope="module")
def hostile():
    arms = {"base": {}, HOSTILE: {"chunk": 128}}
    result = simulate(inject(2, 512, name=HOSTILE), arms=arms, criteria=NO_SLOWER)
    result.name = result.model = HOSTILE
    return result_report(result)


def test_a_comparison_shows_its_interval_its_accounting_and_its_stalls(noisy):
    text = terminal(result_report(noisy))
    assert re.search(
        r"injected TTFT p50 .* \+1\d\d\.\d% +\+1\d\d\.\d% to \+1\d\d\.\d% +worse", text
    )
    assert re.search(r"stall \(both\) +2 × 7\d\.\d ms +16 × 2\d\.\d ms +\+\d+ ms", text)
    assert re.search(r"65-128 tokens +1 +none +16 ×", text)
    assert "Verdict (simulated): FAIL (pieces: fail)" in text


def test_every_form_says_that_it_is_simulated(noisy):
    report = result_report(noisy)
    for text in (terminal(report), markdown.render_markdown(report), render_html(report)):
        assert "Simulated: these figures come from a cost model" in text
    captions = re.findall("<figcaption>(.*)</figcaption>", render_html(report))
    assert len(captions) >= 5 and all(caption.endswith("simulated") for caption in captions)


def test_users_text_stays_text_in_the_terminal(hostile):
    text = terminal(hostile, width=400)
    assert SHOWN in text and "\x1b" not in text


def test_users_text_stays_text_in_html(hostile):
    page = Page(render_html(hostile))
    assert "script" not in page.tags and SHOWN in page.texts
    assert not {name for name, _ in page.attributes} & {"src", "href"}


def test_users_text_stays_text_in_markdown(hostile):
    page = as_github_shows(hostile)
    assert not {"script", "a", "code", "em"} & set(page.tags)
    assert SHOWN in [text.replace("\u2060", "") for text in page.texts]
    assert not re.search("@team|#12", "".join(page.texts))  # GitHub would notify and link


def test_a_narrow_table_loses_no_figure():
    arms = [f"chunk=128,decode_priority=paced,stretch={n}" for n in range(9)]
    figures = [f"{n}.25k tok/s" for n in range(9)]
    table = Table(
        [Column("metric", numeric=False), *map(Column, arms)], [["a long row name " * 3, *figures]]
    )
    for width in (40, 78):
        text = terminal(Report("t", [], False, [Section("s", [table])]), width)
        assert all(figure in text for figure in figures) and "…" not in text


def test_a_long_command_can_be_pasted():
    command = "stepdeck policy set chunk=128 prefill_compute_share=0.3 --url http://127.0.0.1:8470"
    for width in (30, 60):
        lines = terminal(Report("t", [], False, [], [Command(command)]), width).partition("\n")[2]
        assert lines.replace("\\\n", "").split() == command.split()


def test_a_large_run_opens_its_largest_failure(monkeypatch):
    cells = [closed(name="sizes", prompt=[64, 96, 128, 160]), closed(name="long", prompt=2048)]
    criteria = [{"metric": "ttft_p50_ms", "expect": "no_worse"}]
    result = simulate(*cells, arms={"a": {}, "b": {"chunk": 32}}, criteria=criteria)
    text = terminal(result_report(result))
    assert re.search(r"sizes \(4 cells\) +fail", text)
    assert re.findall(r"^(\S+): what b changed", text, re.MULTILINE) == ["long"]
    assert terminal(result_report(result, "sizes")).count(": what b changed") == 4
    with pytest.raises(BadInput, match="did you mean 'long'"):
        result_report(result, "lnog")
    whole = markdown.render_markdown(result_report(result))
    monkeypatch.setattr(markdown, "MAX_CHARACTERS", len(whole) // 2)
    assert "more sections would not fit" in markdown.render_markdown(result_report(result))


def test_what_was_not_measured_is_left_out_and_failures_are_not():
    text = terminal(result_report(simulate(closed(prompt=64, output=1, timeout_s=0.001))))
    assert re.search(r"^timeout +2", text, re.MULTILINE)
    assert "current (invalid)" in text and "TTFT" not in text


def test_chunks_of_several_tokens_are_not_called_token_gaps():
    result = simulate(closed())
    result.trials[0].metrics["tokens_per_chunk"] = 4
    text = terminal(result_report(result))
    assert "gap between chunks p50" in text and "ITL" not in text


def test_every_colour_on_a_page_is_the_palettes(noisy):
    html = render_html(result_report(noisy))
    palette = {shade for colour in COLOURS.values() for shade in (colour.dark, colour.light)}
    assert set(re.findall(r"#[0-9a-f]{3,6}\b", html)) == palette
    assert set(re.findall(r"var\(--([\w-]+)\)", html)) == COLOURS.keys()
    assert re.search(r'<rect class="stall"[^>]*><title>stall \(both\)', html)


def test_a_text_plot_shows_its_limits_and_names_its_markers():
    series = [Series("tried", [(1, 1), (90, 80)], False), Series("A (now)", [(10, 10)], marker="A")]
    plot = Plot("p", "x", HOSTILE, series, True, True, marks={50: ""}, levels={50: ""})
    report = Report("t", [], False, [], [replace(plot, essential=True)])
    for text in (terminal(report, 100), markdown.render_markdown(report)):
        assert re.search(r"50┤─+[┼─]+\n[\s\S]* 10┤ +A +│[\s\S]* 1┤•", text)
        assert "•\u00a0tried   A\u00a0(now)   x, log scale" in text and "\x1b" not in text


def test_no_two_meanings_share_a_colour():
    meanings = [colour for name, colour in COLOURS.items() if name != "arm-a"]  # it is plain ink
    assert len({shade for each in meanings for shade in each[:2]}) == 2 * len(meanings)
