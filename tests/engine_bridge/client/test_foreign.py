import itertools
import json
import random

import msgspec
import pytest

from engine_bridge.client.balancers import SeveralServers
from engine_bridge.client.foreign import MetricsReader, Sampler
from engine_bridge.client.foreign_metrics import parse_scrape
from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, Unavailable
from tests.engine_bridge.client.metrics_server import metrics_server
from tests.recipes.mock_server import mock_server

RUNNING = "vllm:num_requests_running 2\n"


def sampled(*scrapes, every_s=2.0):
    """The last sample of these scrapes."""
    sampler = Sampler()
    return [sampler.sample(parse_scrape(text), n * every_s) for n, text in enumerate(scrapes)][-1]


def ttft(counts, prefix="vllm", labels=""):
    name = f"{prefix}:time_to_first_token_seconds_bucket"
    return "".join(f'{name}{{le="{bound}"{labels}}} {n}\n' for bound, n in counts.items())


def test_nan_gauges_are_unknown_and_the_rest_is_read():
    sample = sampled(f"vllm:kv_cache_usage_perc NaN\nvllm:num_requests_waiting -nan\n{RUNNING}")
    stored = json.loads(msgspec.json.encode(sample), parse_constant=pytest.fail)
    assert (stored["kv_usage"], stored["waiting"], stored["running"]) == (None, None, 2)


@pytest.mark.parametrize(
    ("lines", "usage"),
    [
        ("vllm:gpu_cache_usage_perc 0.4", 0.4),
        ("vllm:kv_cache_usage_perc 0.4", 0.4),
        ("vllm:gpu_cache_usage_perc 0.4\nvllm:kv_cache_usage_perc 0.4", 0.4),
        ("vllm:gpu_cache_usage_perc 0.4\nvllm:kv_cache_usage_perc NaN", 0.4),
        (
            'vllm:kv_cache_usage_perc{engine="0"} 0.2\nvllm:kv_cache_usage_perc{engine="1"} .6',
            0.4,
        ),
        ("", None),
    ],
)
def test_kv_usage_under_each_name(lines, usage):
    assert sampled(RUNNING + lines).kv_usage == pytest.approx(usage)


SERIES = {
    "tensor ranks repeat": ("sglang:num_running_reqs", {f'tp_rank="{n}"': 3 for n in range(8)}, 3),
    "engines add": ("vllm:num_requests_running", {'engine="0"': 5, 'engine="1"': 3}, 8),
    "data ranks add": (
        "sglang:num_running_reqs",
        {f'dp_rank="{n // 2}",tp_rank="{n}",pp_rank="0"': 3 + n // 2 for n in range(4)},
        7,
    ),
    "priorities are parts of a total": (
        "sglang:num_running_reqs",
        {'priority=""': 5, 'priority="0"': 2, 'priority="1"': 3},
        5,
    ),
    "one engine unknown": (
        "vllm:num_requests_running",
        {'engine="0"': 5, 'engine="1"': "NaN"},
        None,
    ),
    "a wrapper's prefix": (
        "ray_vllm:num_requests_running",
        {'WorkerId="a"': 5, 'WorkerId="b"': 3},
        8,
    ),
    "and its spelling": ("my_app_vllm_num_requests_running", {'engine="0"': 5}, 5),
    "an exporter's spelling": ("sglang_num_running_reqs", {'note="a, \\"b\\" }"': "4e0 1700"}, 4),
}


@pytest.mark.parametrize(("name", "series", "running"), SERIES.values(), ids=SERIES)
def test_series_are_combined_by_what_their_labels_mean(name, series, running):
    text = "\r\n".join(f"{name}{{{labels}}} {value}" for labels, value in series.items())
    assert sampled(text).running == running


def test_a_longer_name_or_a_broken_line_disturbs_nothing():
    text = 'vllm:num_requests_waiting_by_reason{reason="a"} 9\nvllm:num_requests_waiting 1\n'
    sample = sampled(f'{text}vllm:num_requests_running{{engine="0 4\n')
    assert (sample.waiting, sample.running) == (1, None)


def test_throughput_comes_from_the_counter():
    scrapes = [f"sglang:generation_tokens_total {n}\nsglang:gen_throughput 7" for n in (100, 160)]
    assert sampled(scrapes[0]).output_tokens_per_s is None
    assert sampled(*scrapes).output_tokens_per_s == 30


def test_a_counter_that_falls_starts_a_new_life():
    sample = sampled(*(f"vllm:generation_tokens_total {n}" for n in (100, 160, 5)))
    assert (sample.seq, sample.time, sample.output_tokens_per_s) == (1, 0, None)


def test_llama_cpp_reports_no_kv_usage_and_no_ttft():
    sample = sampled(
        "# TYPE llamacpp:prompt_tokens_total counter\nllamacpp:prompt_tokens_total 30\n"
        "llamacpp:prompt_tokens_cached_total 10\nllamacpp:requests_processing 0\n"
    )
    assert (sample.kv_usage, sample.ttft_p50_ms) == (None, None)
    assert (sample.running, sample.cache_hit_rate) == (0, 0.25)


def test_a_median_past_the_last_bucket_is_only_a_bound():
    sample = sampled(ttft({1.0: 1, 30.0: 20, "+Inf": 100}, "sglang"))
    assert sample.ttft_p50_ms == 30_000
    assert sample.lower_bounds == ["ttft_p50_ms", "ttft_p99_ms"]


def test_percentiles_cover_the_recent_window_of_all_engines():
    def scrape(quick, slow):
        counts = {0.1: quick, 0.2: quick + slow, "+Inf": quick + slow}
        return "".join(ttft(counts, labels=f',engine="{n}"') for n in (0, 1))

    assert sampled(scrape(900, 0), scrape(900, 10)).ttft_p50_ms == pytest.approx(150)
    assert sampled(scrape(900, 0), *[scrape(900, 10)] * 20).ttft_p50_ms is None


def test_mangled_scrapes_give_finite_figures_or_none():
    clean = f'{RUNNING}vllm:generation_tokens_total{{engine="0"}} 1e3\n{ttft({1: 1, "+Inf": 2})}'
    draw, sampler = random.Random(0), Sampler()
    for moment in range(1500):
        text = list(clean)
        for _ in range(3):
            text[draw.randrange(len(text))] = draw.choice(
                [*'{}"\\,= -9\n', "e999", "nan", "9" * 400]
            )
        if scrape := parse_scrape("".join(text)):
            figures = msgspec.structs.astuple(sampler.sample(scrape, moment))[:-2]
            assert all(0 <= figure < 1e300 for figure in figures if figure is not None)


def test_reading_a_server_that_mounts_its_route_and_wants_a_key():
    pages = {
        "/metrics": 307,
        "/metrics/": "llamacpp:requests_deferred 4",
        "/v1/models": '{"data": [{"id": "tiny.gguf"}]}',
    }
    with metrics_server(pages, key="k") as url:
        reader = MetricsReader(f"{url}/metrics", Keys("k"))
        assert (reader.read().waiting, reader.server, reader.model) == (4, "llama.cpp", "tiny.gguf")
        with pytest.raises(BadInput, match="--api-key"):
            MetricsReader(url, Keys()).read()


@pytest.mark.parametrize(
    ("page", "cause"),
    [(501, "--metrics"), ("<html></html>", "holds no metric of vllm"), ("x" * 2000, "limit")],
    ids=["off", "unknown", "too large"],
)
def test_a_server_with_nothing_to_read_says_why(monkeypatch, page, cause):
    monkeypatch.setattr("engine_bridge.client.http.MAX_REPLY_BYTES", 1000)
    with metrics_server({"/metrics": page}) as url, pytest.raises(Unavailable, match=cause):
        MetricsReader(url, Keys()).read()


def test_figures_under_two_spellings_are_counted_once():
    assert sampled(f"ray_{RUNNING}{RUNNING}").running == 2


@pytest.mark.parametrize("totals", [(900_000, 10), (10, 900_000), (10, 500, 900), (900, 500, 10)])
@pytest.mark.parametrize("good_reads", [0, 2])
def test_servers_that_answer_in_turn_give_one_message_and_no_figure(totals, good_reads):
    rising, answering = itertools.count(), itertools.repeat(totals[0])

    def page(_):
        return f"vllm:generation_tokens_total {next(answering) + next(rising)}"

    with mock_server(metrics=page) as server:
        reader = MetricsReader(server.url, Keys())
        assert [reader.read().seq for _ in range(good_reads)] == [1, 2][:good_reads]
        answering = itertools.cycle(totals[1:] + totals[:1])
        for _ in range(3):
            with pytest.raises(SeveralServers, match="in turn"):
                reader.read()


def test_two_quick_restarts_are_not_two_servers():
    pages, seqs = {}, []
    with metrics_server(pages) as url:
        reader = MetricsReader(url, Keys())
        for total in (900, 950, 5, 105, 5):
            pages["/metrics"] = f"vllm:generation_tokens_total {total}"
            seqs.append(reader.read().seq)
    assert seqs == [1, 2, 1, 2, 1]
