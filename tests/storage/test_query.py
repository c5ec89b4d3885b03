import pytest

from engine_bridge.protocol.errors import BadInput
from storage.inspect.query import run_query
from tests.storage.made import record, rows, step, steps

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM step_events",
        "DELETE FROM steps",
        "WITH x AS (SELECT 1) UPDATE run_records SET name = 'x' RETURNING 1",
        "DROP VIEW steps",
        "CREATE TEMP TABLE t (x)",
        "ATTACH '{folder}/other.db' AS other",
        "ATTACH ':memory:' AS other",
        "VACUUM INTO '{folder}/other.db'",
        "PRAGMA query_only = OFF",
        "PRAGMA user_version = 9",
        "PRAGMA journal_mode = DELETE",
        "BEGIN IMMEDIATE",
        "SELECT load_extension('{folder}/other')",
    ],
)
def test_a_query_can_only_read(history, tmp_path, sql):
    record(history, steps(1, 3))
    with pytest.raises(BadInput, match="can only read"):
        run_query(history, sql.format(folder=tmp_path))
    assert rows(history, "SELECT count(*), name FROM steps, runs") == [(3, "test")]
    assert not list(tmp_path.glob("other*"))


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT 1; DELETE FROM step_events", "one statement at a time"),
        ("SELECT * FROM step", "did you mean 'steps'"),
        ("SELECT duration FROM steps", "did you mean 'duration_"),
        ("SELECT ttft_ms FROM steps", "lists a view's columns"),
        ("SELEKT", "syntax error"),
        ("SELECT ?", "bindings"),
        ("-- nothing", "no query"),
        ("SELECT '\0'", "null"),
        ("SELECT '\ud800'", "cannot run"),
        ("SELECT zeroblob(1000000000)", "too big"),
    ],
)
def test_a_mistake_is_named(history, sql, cause):
    with pytest.raises(BadInput, match=cause):
        run_query(history, sql)


def test_time_and_rows_are_limited(history):
    with pytest.raises(BadInput, match=r"limit of 0\.05 s"):
        run_query(history, f"{FOREVER} SELECT count(*) FROM n", time_limit_s=0.05)
    result = run_query(history, f"{FOREVER} SELECT i FROM n", max_rows=2)
    assert (result.rows, result.truncated) == ([(1,), (2,)], True)


def test_reading_includes_json_and_checks(history):
    record(history, [step(prompts={"a": 5, "b": 6})])
    sql = "SELECT sum(json_extract(value, '$.tokens')) FROM steps, json_each(prefills)"
    assert rows(history, sql) == [(11,)]
    assert rows(history, "PRAGMA integrity_check") == [("ok",)]
    assert rows(history, "SELECT name FROM pragma_table_info('gaps') LIMIT 1") == [("run_id",)]


def test_columns_of_one_name_all_survive(history):
    assert run_query(history, "SELECT 1 a, 2 a, 3 a;").objects() == [{"a": 1, "a_2": 2, "a_3": 3}]


def test_percentile_is_the_projects_own_and_passes_over_null(history):
    values = "FROM (SELECT value AS x FROM json_each('[8, null, 1, 4, 2]'))"
    levels = "percentile(x, 0), percentile(x, 50), percentile(x, 90), percentile(NULL, 99)"
    assert run_query(history, f"SELECT {levels} {values}").rows == [
        pytest.approx((1, 3, 6.8, None))
    ]
    for wrong in ("x, 101", "x, x", "'slow', 50", "x, NULL", "x"):
        with pytest.raises(BadInput, match="percentile takes numbers and one level"):
            run_query(history, f"SELECT percentile({wrong}) {values}")
