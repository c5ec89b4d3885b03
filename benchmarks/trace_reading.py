"""Reading a trace takes time and memory in step with its size, up to a week of Azure's."""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from recipes.load.datasets.traces import read_trace

WEEK_ROWS = 27_000_000
_BATCH = 100_000


def write_trace(path: Path, rows: int) -> None:
    chance, now = np.random.default_rng(0), np.datetime64("2024-05-12T00:00:00", "us")
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for done in range(0, rows, _BATCH):
            size = min(_BATCH, rows - done)
            times = now + np.cumsum(chance.integers(1, 44_000, size)).astype("timedelta64[us]")
            now, lengths = times[-1], chance.integers(1, (8000, 1000), (size, 2)).tolist()
            pairs = zip(np.datetime_as_string(times).tolist(), lengths, strict=True)
            file.writelines(f"{at}+00:00,{prompt},{output}\n" for at, (prompt, output) in pairs)


def read(path: Path) -> tuple[int, float, int]:
    """Rows, seconds, and the bytes that the trace then holds."""
    before, began = psutil.Process().memory_info().rss, time.process_time()
    trace = read_trace(path)
    return len(trace), time.process_time() - began, psutil.Process().memory_info().rss - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=WEEK_ROWS)
    most = parser.parse_args().rows
    each_us = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (most // 100, most // 10, most):
            write_trace(path := Path(folder, "trace.csv"), rows)
            with ProcessPoolExecutor(1) as fresh:
                found, seconds, held = fresh.submit(read, path).result()
            each_us.append(seconds / found * 1e6)
            print(
                f"{found:>11,} rows, {path.stat().st_size / 2**20:5.0f} MiB: {seconds:6.1f} CPU s, "
                f"{each_us[-1]:.1f} µs a row, {held / 2**20:.0f} MiB held",
                flush=True,
            )
    raise SystemExit(each_us[-1] > 2 * each_us[0])


if __name__ == "__main__":
    main()
