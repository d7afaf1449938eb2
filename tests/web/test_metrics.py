"""The metrics, the rules and the dashboard, with a real Prometheus."""

import json
import re
import subprocess
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from pagecast.web import metrics
from tests.broker import find_free_ports
from tests.processes import find_program, wait_until
from tests.web.conftest import MARKUP_PAGE

MONITORING_DIRECTORY = Path(__file__).parents[2] / "monitoring"
DASHBOARD_QUERIES = [
    target["expr"].replace("$page", "(site)")
    for panel in json.loads((MONITORING_DIRECTORY / "grafana/dashboards/pagecast.json").read_text())["panels"]
    for target in panel["targets"]
]


def run_promtool(*arguments, **options):
    """Run `promtool` with `arguments` and the `subprocess.run` `options`, and assert that it succeeds."""
    result = subprocess.run([find_program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_metrics_and_rules(shared_api):
    text = shared_api.get("/metrics").text
    run_promtool("check", "metrics", input=text)
    run_promtool("check", "config", "--syntax-only", MONITORING_DIRECTORY / "prometheus.yml")
    run_promtool("test", "rules", Path(__file__).with_name("rules.yml"))
    metric_names = {sample.name for family in text_string_to_metric_families(text) for sample in family.samples}
    assert all(name.startswith("pagecast_") for name in metric_names)
    metric_names |= {f"pagecast_{name}" for name, *_ in metrics._GAUGES.values()} | set(
        re.findall(r"# TYPE (\w+)", text)
    )
    assert (
        set(re.findall(r"pagecast_\w+", (MONITORING_DIRECTORY / "rules.yml").read_text() + " ".join(DASHBOARD_QUERIES)))
        <= metric_names
    )


def test_prometheus_scrapes_metrics_and_runs_dashboard_queries(shared_api, tmp_path):
    scrape_config = {
        "job_name": "pagecast",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [shared_api.base_url.netloc.decode()]}],
    }
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"scrape_configs": [scrape_config], "rule_files": [str(MONITORING_DIRECTORY / "rules.yml")]})
    )
    address = f"127.0.0.1:{find_free_ports(1)[0]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def run_query(expression):
        """Return the result of the PromQL `expression`, or None while Prometheus is starting."""
        try:
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
        except httpx.ConnectError:
            return None
        assert response.status_code in (200, 503), response.text
        return response.json()["data"]["result"] if response.status_code == 200 else None

    with subprocess.Popen([find_program("prometheus"), *flags], cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            samples = wait_until(lambda: run_query("pagecast_actual_views"))
            views = {sample["metric"]["page"]: sample["value"][1] for sample in samples}
            assert (len(views), views[MARKUP_PAGE]) == (6, "9000")
            (peak,) = run_query('pagecast_next_hour_peak_views{page="(site)"}')
            assert float(peak["value"][1]) == max(shared_api.get("/api/forecast").json()["mean"][:2])
            # The other queries need Kafka, hooks or a rate.
            assert sum(bool(run_query(expression)) for expression in DASHBOARD_QUERIES) >= 8
        finally:
            prometheus.kill()
