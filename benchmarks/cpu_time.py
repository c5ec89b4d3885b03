"""`--cpu-time`, for benchmarks of the real model on a machine that runs other work."""

import argparse
import time


def parse_with_threads(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Threads that share their cores mostly wait for each other, which swamps any difference. With
    `--cpu-time` there is one thread, and `perf_counter`, which times steps, counts CPU time."""
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--threads", type=int)
    either.add_argument("--cpu-time", action="store_true", help="one thread, timed by its CPU time")
    given = parser.parse_args()
    if given.cpu_time:
        given.threads, time.perf_counter = 1, time.process_time
    return given
