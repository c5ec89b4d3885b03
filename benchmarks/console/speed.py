"""The console's first paint, key latency and CPU use, in a real pseudo-terminal.

python -m benchmarks.console.speed [paint] [keys] [cpu]
"""

import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil

from benchmarks.console.terminal import Terminal
from benchmarks.console.traffic import busy_engine, steps_so_far

SIZES = ((80, 24), (200, 50))
# Each key, with what shows that it was answered.
TOUR = (
    (" ", "PAUSED"),
    (" ", "● LIVE"),
    ("-", r"Step time · (7\d|14\d|2 min)"),
    ("+", r"Step time · [13]\d s"),
    ("2", r"Requests · \d"),
    ("down", r"(?m)TTFT.*\n.? \S.*\n.?▸"),
    ("enter", r"preempted ┈.*\n.*\n *\n (Stalled by|No prompt)"),
    ("backspace", r"Requests · \d"),
    ("g", r"(?m)TTFT.*\n.?▸"),
    ("3", "Longest token gaps"),
    ("4", "prefix_caching"),
    ("5", "quick A/B"),
    ("6", "Runs · "),
    ("7", "Policy switches"),
    ("1", "Step time ·"),
    ("?", "esc closes"),
    ("?", r"\A(?![\s\S]*esc closes)"),
)
TOURS = 3
CPU_SECONDS = 10


def paint(db: Path) -> None:
    with busy_engine(10) as engine:
        frames, charts = [], []
        for _ in range(3):
            with Terminal("attach", engine.url, "--db", db) as terminal:
                frames.append(terminal.wait_for("1 Live") - terminal.started)
                charts.append(
                    terminal.wait_for(r"[\dk] steps[\s\S]*Prefill share") - terminal.started
                )
    print(f"first paint {median(frames):.2f} s; steps and every chart {median(charts):.2f} s")


def keys(db: Path) -> None:
    with busy_engine(0.7) as engine:
        for size in SIZES:
            with Terminal("attach", engine.url, "--db", db, size=size) as terminal:
                terminal.wait_for(r"rec \d")
                time.sleep(4)
                steps, began = steps_so_far(engine), time.monotonic()
                took = defaultdict(list)
                for _ in range(TOURS):
                    for place, (key, answer) in enumerate(TOUR):
                        assert terminal.text
                        sent = terminal.press(key)
                        time.sleep(0.25)  # the emulator waits, so as not to compete
                        took[place].append((terminal.wait_for(answer, 20) - sent) * 1000)
                rate = (steps_so_far(engine) - steps) / (time.monotonic() - began)
            print(
                f"{size[0]}x{size[1]} at {rate:,.0f} steps/s; ms for each key, the first time first"
            )
            for place, times in took.items():
                print(f"  {TOUR[place][0]!r:9}", *(f"{ms:4.0f}" for ms in times))
            every = sorted(ms for times in took.values() for ms in times)
            p90, over = every[len(every) * 9 // 10], sum(ms > 50 for ms in every)
            print(f"  median {median(every):.0f}, p90 {p90:.0f}, max {every[-1]:.0f}", end="; ")
            print(f"{over} of {len(every)} over 50 ms")


def cpu(db: Path) -> None:
    with busy_engine(9.9) as engine:
        time.sleep(15)  # so that the charts are not mostly empty
        for size in SIZES:
            with Terminal("attach", engine.url, "--db", db, size=size) as terminal:
                terminal.wait_for(r"rec \d")
                time.sleep(3)
                console = psutil.Process(terminal.process.pid)
                processes = [console, *console.children()]
                steps, before = steps_so_far(engine), [sum(p.cpu_times()[:2]) for p in processes]
                time.sleep(CPU_SECONDS)
                own, recorder = (
                    (sum(process.cpu_times()[:2]) - start) / CPU_SECONDS
                    for process, start in zip(processes, before, strict=True)
                )
                rate = (steps_so_far(engine) - steps) / CPU_SECONDS
            print(f"{size[0]}x{size[1]} at {rate:.0f} steps/s: ", end="")
            print(f"console {own:.1%} of a core, its recorder {recorder:.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (paint, keys, cpu)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder) / "history.db")
