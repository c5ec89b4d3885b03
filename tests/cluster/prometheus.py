"""A real Prometheus on loopback, with the rules of deploy/prometheus."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from tests.cluster.kubernetes import program
from tests.engine_bridge.calls import eventually, free_port

RULES = Path(__file__).parents[2] / "deploy" / "prometheus" / "alerts.yaml"


class Prometheus:
    def __init__(self, client):
        self._client = client

    def ask(self, path, **parameters):
        reply = self._client.get(f"/api/v1/{path}", params=parameters)
        assert reply.is_success, (parameters, reply.text)
        return reply.json()["data"]

    def query(self, expression):
        """Each result's labels and value."""
        found = self.ask("query", query=expression)["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def rules(self, *, hurried):
        groups = self.ask("rules")["groups"]
        own = [group for group in groups if group["file"].endswith("hurried.yaml") == hurried]
        return {rule["name"]: rule for group in own for rule in group["rules"]}

    def firing(self, name):
        """The alerts of this rule that fire once its `for` is left out."""
        return [a for a in self.rules(hurried=True)[name]["alerts"] if a["state"] == "firing"]


@contextmanager
def scraping(folder, ports):
    """`ports` are by job. It loads the rules as shipped, and a copy that waits for no `for`."""
    hurried = yaml.safe_load(RULES.read_text())
    for rule in (rule for group in hurried["groups"] for rule in group["rules"]):
        rule.pop("for", None)
        rule["labels"]["hurried"] = "yes"
    (folder / "hurried.yaml").write_text(json.dumps(hurried))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES), "hurried.yaml"],
        "scrape_configs": [
            {"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
            for job, port in ports.items()
        ],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with (
        log.open("w") as file,
        subprocess.Popen(
            [*command, f"--web.listen-address={address}"], cwd=folder, stderr=file
        ) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30) as client,
    ):

        def is_ready():
            assert process.poll() is None, log.read_text()[-2000:]
            try:
                return client.get("/-/ready").is_success
            except httpx.TransportError:
                return False

        try:
            eventually(is_ready)
            yield Prometheus(client)
        finally:
            process.kill()
