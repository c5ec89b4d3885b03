"""A real Prometheus scrapes `record` of simulated servers, with our rules and dashboard."""

import json
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
import yaml

from engine_bridge.control.ring import BLOCK_EVENTS, RING_EVENTS
from tests.cluster.prometheus import RULES, scraping
from tests.conftest import launcher
from tests.engine_bridge.calls import Caller, free_port
from tests.storage.made import wait_for

DEPLOY = RULES.parents[1]
DASHBOARD = json.loads((DEPLOY / "grafana" / "fleet.json").read_text())
QUERIES = {p["title"]: t["expr"] for p in DASHBOARD["panels"] for t in p.get("targets", ())}
TENANT = 'rag "x"} 1 \\ {{ $value }} é'
# `record` where no disk is large enough, since a test cannot fill a real one.
ON_A_FULL_DISK = (
    "from recipes.monitor import disk; disk.RESERVE_BYTES = 2**62; "
    "from console.cli import main; main()"
)


@contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def traffic(slow, steady):
    """On `slow`, a tenant's long prompts stall a chat, and some requests are refused."""
    done = threading.Event()

    def repeat(url, user, prompt, output):
        caller, first = Caller(url), 0
        while not done.wait(0.5):
            with suppress(httpx.TransportError):
                first += 1
                caller.complete([first] * prompt, user=user, max_tokens=output, ignore_eos=True)

    calls = [(slow, "chat", 20, 150), (slow, TENANT, 8000, 2), (slow, "greedy", 20, 60_000)]
    threads = [
        threading.Thread(target=repeat, args=call) for call in [*calls, (steady, "chat", 20, 20)]
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.fixture(scope="module")
def site(tmp_path_factory, cluster, fast_cost):
    """The job `fleet` records three servers. `pods` runs as in the manifest, and finds none."""
    folder, ports = tmp_path_factory.mktemp("site"), {"fleet": free_port(), "pods": free_port()}
    (instant := folder / "instant.json").write_text(
        '{"base_ms": 0.001, "decode_ms": 0, "prefill_base_ms": 0, "prefill_token_ms": 0.0001}'
    )
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(cluster.admin))
        launch = stack.enter_context(launcher())
        slow = launch(chunk=8192, kv_tokens=32768)
        steady, spare = launch(simulate=fast_cost), launch(simulate=instant)
        urls = [f"--url={each.url}" for each in (slow, steady, spare)]
        own = [f"--db={folder / 'fleet.db'}", f"--metrics-port={ports['fleet']}"]
        slo = "--slo=ITL max under 400 ms and TTFT p99 under 30 s"
        recorder = stack.enter_context(running("-m", "console", "record", *urls, *own, slo))
        own = [f"--db={folder / 'pods.db'}", *manifest_arguments(ports["pods"])]
        troubled = stack.enter_context(running("-c", ON_A_FULL_DISK, "record", *own))
        prometheus = stack.enter_context(scraping(folder, ports))
        wait_for(lambda: len(prometheus.query("stepdeck_server_info")) == 3)
        stack.enter_context(traffic(slow.url, steady.url))
        yield SimpleNamespace(
            prometheus=prometheus,
            recorder=recorder,
            troubled=troubled,
            spare=spare,
            restart_spare=lambda: launch(simulate=instant, port=httpx.URL(spare.url).port),
            slow=slow.url.removeprefix("http://"),
        )


def manifest_arguments(port):
    """The pod's own, but on loopback."""
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes" / "recorder.yaml").read_text()))
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    flags = dict(word.split("=", 1) for word in container["args"])
    assert flags["--metrics-host"] == "0.0.0.0"
    assert int(flags["--metrics-port"]) == container["ports"][0]["containerPort"]
    flags |= {"--metrics-host": "127.0.0.1", "--metrics-port": port}
    return [f"{flag}={value}" for flag, value in flags.items()]


def fired(site, rule, label="server"):
    """That label of each alert, once the rule fires and its shipped form is at least pending."""
    alerts = wait_for(lambda: site.prometheus.firing(f"Stepdeck{rule}"))
    wait_for(lambda: site.prometheus.rules(hurried=False)[f"Stepdeck{rule}"]["alerts"])
    for text in (text for alert in alerts for text in alert["annotations"].values()):
        assert "error expanding" not in text and "<no value>" not in text
    return {alert["labels"][label] for alert in alerts}


def test_a_breach_fires_for_its_server_and_the_other_rules_are_quiet(site):
    assert fired(site, "SloBroken") == fired(site, "Failure") == {site.slow}
    wait_for(lambda: site.slow in fired(site, "LastingFinding"))
    for rule in ("ServerDown", "ServerRestarted", "RecorderDown", "EventsMissed"):
        assert not site.prometheus.firing(f"Stepdeck{rule}"), rule


def test_the_tenant_to_blame_is_named_as_it_was_written(site):
    worst = "topk(1, sum by (tenant) (stepdeck_tenant_stall_caused_seconds_total) > 0.4)"
    assert wait_for(lambda: site.prometheus.query(worst))[0][0] == {"tenant": TENANT}


def test_a_recorder_in_trouble_fires_its_own_rules(site):
    assert fired(site, "RecorderUnhealthy", "job") == fired(site, "DiskFilling", "job") == {"pods"}
    site.troubled.kill()
    assert fired(site, "RecorderDown", "job") == {"pods"}


def test_a_server_dies_returns_and_outruns_the_recorder(site):
    name = site.spare.url.removeprefix("http://")
    site.spare.stop()
    assert fired(site, "ServerDown") == {name}
    caller = Caller(site.restart_spare().url)
    assert fired(site, "ServerRestarted") == {name}
    wait_for(lambda: not site.prometheus.firing("StepdeckServerDown"))
    site.recorder.send_signal(signal.SIGSTOP)
    try:
        while caller.status().last_seq < RING_EVENTS + 12 * BLOCK_EVENTS:
            assert caller.complete(max_tokens=8000, ignore_eos=True).is_success
    finally:
        site.recorder.send_signal(signal.SIGCONT)
    assert fired(site, "EventsMissed") == {name}
    assert not site.prometheus.query('resets({__name__="stepdeck_stall_seconds_total"}[1h]) > 0')


@pytest.mark.parametrize("title", QUERIES)
def test_each_panel_has_data(site, title):
    """After the tests above, which gave it a restart to show."""
    expression = QUERIES[title].replace("$__rate_interval", "10m")
    found = wait_for(lambda: site.prometheus.query(re.sub(r"\$job|\$server", ".*", expression)))
    assert all(value >= 0 for _, value in found), found
    assert not site.prometheus.query(re.sub(r"\$job|\$server", "nobody", expression))


def test_the_dashboards_menus_have_entries(site):
    for menu in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", menu["query"]).groups()
        matching = {"match[]": series.replace("$job", "fleet")}
        assert site.prometheus.ask(f"label/{label}/values", **matching)


def test_every_rule_is_healthy_and_has_fired(site):
    rules = site.prometheus.rules(hurried=False)
    assert {rule["health"] for rule in rules.values()} == {"ok"}
    past = site.prometheus.query('last_over_time(ALERTS{alertstate="firing"}[1h])')
    assert {labels["alertname"] for labels, _ in past} == set(rules)


def test_the_systemd_unit_records(start_engine, tmp_path, monkeypatch):
    """Its command and its example settings, outside the sandbox."""
    unit = (DEPLOY / "systemd" / "stepdeck-recorder.service").read_text()
    for name, value in re.findall(
        r"^(\w+)=(.*)", (DEPLOY / "systemd/recorder.env").read_text(), re.M
    ):
        monkeypatch.setenv(name, *shlex.split(value))
    monkeypatch.setenv("STEPDECK_URL", start_engine())
    line = re.search(r"^ExecStart=\S+ (.*)", unit, re.M)[1].replace("9464", str(free_port()))
    words = line.replace("/var/lib/stepdeck", str(tmp_path)).split()
    subprocess.run([sys.executable, "-m", "console", *words, "--duration=0"], check=True)
    assert (tmp_path / "history.db").exists()
