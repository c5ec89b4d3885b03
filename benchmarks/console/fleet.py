"""How soon the console answers a key while it records a fleet of busy servers.

    python -m benchmarks.console.fleet [--servers 64] [--tours 5]

The goal is 100 ms from each key to its answer, in a real pseudo-terminal. The CPU time that the
console's main thread spends after each key is given too, since other load does not lengthen that.
Backspace stands for Esc, which Textual holds for 100 ms to tell it from an escape sequence.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil

from benchmarks.console.terminal import Terminal
from benchmarks.history.stand_in_fleet import stand_in_fleet

# Each key, with what shows once it has been answered.
_TOUR = (
    ("G", r"▸.*\n all "),
    ("g", r"findings.*\n.?▸"),
    ("s", "server↓"),
    ("S", "server↑"),
    ("enter", "1 ?Live"),
    ("2", "Requests ·|no request"),
    ("backspace", "Servers · "),
    ("8", "Clients of every server"),
    ("4", "Roll out a change"),
    ("1", "Servers · "),
)
_GOAL_MS = 100


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--servers", type=int, default=64)
    parser.add_argument("--tours", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, stand_in_fleet(given.servers) as urls:
        flags = ["--db", Path(folder) / "history.db", *(f"--url={url}" for url in urls)]
        with Terminal("attach", *flags) as terminal:
            terminal.wait_for(rf"Servers · {given.servers} up")
            time.sleep(10)
            _report_cpu(psutil.Process(terminal.process.pid))
            _report_keys(terminal, given.tours)


def _report_cpu(console: psutil.Process, seconds: float = 10) -> None:
    processes = [console, *console.children()]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(seconds)
    own, recorder = (
        (sum(process.cpu_times()[:2]) - start) / seconds
        for process, start in zip(processes, before, strict=True)
    )
    print(f"on the table: console {own:.1%} of a core, its recorder {recorder:.1%}")


def _cpu_ms(terminal: Terminal) -> float:
    """Of the main thread, which is the one that answers keys."""
    pid = terminal.process.pid
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e6


def _report_keys(terminal: Terminal, tours: int) -> None:
    took, spent = defaultdict(list), defaultdict(list)
    for _ in range(tours):
        for key, answer in _TOUR:
            assert terminal.text
            before_ms, sent = _cpu_ms(terminal), terminal.press(key)
            time.sleep(0.5)  # the emulator waits, so as not to compete
            spent[key].append(_cpu_ms(terminal) - before_ms)
            took[key].append((terminal.wait_for(answer, 20) - sent) * 1000)
        for _ in range(20):  # through the other columns, and back to the first order
            if "↓" not in terminal.text and "↑" not in terminal.text:
                break
            terminal.press("s")
            time.sleep(0.3)
    for key, times in took.items():
        print(f"  {key!r:9}", *(f"{ms:4.0f}" for ms in times), end="   CPU")
        print(*(f"{ms:4.0f}" for ms in spent[key]))
    every = sorted(ms for times in took.values() for ms in times)
    p90, over = every[len(every) * 9 // 10], sum(ms > _GOAL_MS for ms in every)
    print(f"median {median(every):.0f} ms, p90 {p90:.0f}, max {every[-1]:.0f}", end="; ")
    print(f"{over} of {len(every)} over {_GOAL_MS} ms")


if __name__ == "__main__":
    main()
