import math
from types import SimpleNamespace

import pytest

from engine_bridge.client.fleet import UrlFleet
from engine_bridge.client.keys import Keys
from recipes.monitor.disk import DAY_S, DISK_FILLING, RESERVE_BYTES, DiskForecast
from recipes.monitor.limits import WatchOptions
from recipes.monitor.watcher import Watcher
from storage.history import History
from tests.engine_bridge.client.metrics_server import metrics_server
from tests.storage.made import rows, wait_for

GB = 10**9


def watched(free_gb, retention_days=None):
    """Two minutes at 4 GB a day, after a first gulp of 1 GB."""
    forecast = DiskForecast(retention_days)
    for second in range(0, 130, 10):
        size = GB + 4 * GB * second // DAY_S if second else 0
        forecast.observe(second, size, free_gb * GB + RESERVE_BYTES)
    return forecast


def test_the_alert_comes_a_day_ahead_and_ends_only_with_two_days_of_room():
    assert watched(5).bytes_per_day == pytest.approx(4 * GB, rel=1e-3)
    assert watched(5).alert(0, None) is None
    alert = watched(3).alert(0, None)
    assert "enough for 18 h" in alert.evidence
    assert watched(7).alert(10, alert).ended_at is None
    assert watched(9).alert(20, alert).ended_by == "recovery"


def test_retention_counts_only_if_it_stops_the_growth_in_time():
    assert watched(3, retention_days=0.5).full_in_s == math.inf
    assert watched(3, retention_days=1).alert(0, None)


def test_a_full_disk_is_an_alert_about_no_server(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**20))
    monkeypatch.setattr("recipes.monitor.watcher._SAVE_EVERY_S", 0)
    told = []
    with (
        History(tmp_path / "history.db") as history,
        metrics_server({"/metrics": "vllm:num_requests_running 0"}) as url,
    ):
        with Watcher(history, UrlFleet([url]), Keys(), WatchOptions(), lambda *a: told.append(a)):
            wait_for(lambda: told)
        assert f"ALERT {DISK_FILLING}: " in told[0][0] and "--keep-steps" in told[0][0]
        stored = rows(history, "SELECT kind, title, server, ended_by FROM alerts")
    assert stored == [("recorder", DISK_FILLING, None, "stop")]
