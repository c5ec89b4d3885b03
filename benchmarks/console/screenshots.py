"""The pictures in docs/images: the real program in a pseudo-terminal, on simulated engines.

    python -m benchmarks.console.screenshots [--size 150x40] [--to FOLDER] [--all]

`--all` takes every screen, to look them over.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.console.svg import to_svg
from benchmarks.console.terminal import Terminal
from benchmarks.console.traffic import busy_engine
from engine_bridge.protocol.policy import Policy

IMAGES = Path(__file__).parents[2] / "docs" / "images"
PUBLISHED = ("live", "stalls", "request", "report")
FLEET_ROWS = 22
ENGINE = ("--simulate", "rtx5090-qwen35", "--port", 0, "--kv-tokens", 20_000)

# Keys, what shows once they have worked, seconds for the screen to fill, and the picture's name.
TOUR = (
    ((), "d starts demo traffic", 1, "welcome"),
    (("d",), "BUSY", 32, None),
    ((), "a tests", 0, "live"),
    (("3",), "filled by", 1, "stalls"),
    (("v",), "Stalled by", 1, "request"),
    (("2",), r"Requests · \d", 1, "requests"),
    (("4", "j", "j", "j", "j", "left"), "off → paced", 1, "policy"),
    (("5",), "acceptance", 1, "lab"),
    (("s", "enter"), "enter ok", 0, None),
    (("chunk=256", "enter"), r"Run \d: ab", 1, "report"),
    (("n", "n", "n", "n", "n"), "against current", 1, "comparison"),
    (("n",), "distributions|percentile", 1, "distributions"),
    (("6",), "Runs · 2", 1, "history"),
    (("7", "enter"), r"\d rows?", 1, "sql"),
    (("6", "p"), "REPLAY", 2, "replay"),
    (("t",), "REPLAY", 3, "light"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="150x40")
    parser.add_argument("--to", type=Path, default=IMAGES)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    columns, rows = map(int, arguments.size.split("x"))
    arguments.to.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        tour_one_engine(home, (columns, rows), arguments.to, every_screen=arguments.all)
        picture_a_fleet(home, (columns, min(rows, FLEET_ROWS)), arguments.to)


def tour_one_engine(home: str, size: tuple[int, int], to: Path, *, every_screen: bool) -> None:
    history = f"{home}/history.db"
    with Terminal(*ENGINE, "--db", history, size=size, XDG_CONFIG_HOME=home) as terminal:
        for keys, sign, seconds, name in TOUR:
            for key in keys:
                terminal.press(key)
                time.sleep(0.3)
            terminal.wait_for(sign)
            time.sleep(seconds)
            if name and (every_screen or name in PUBLISHED):
                save(terminal, to / f"{name}.svg")


def picture_a_fleet(home: str, size: tuple[int, int], to: Path) -> None:
    """Four busy servers, of which the third is slow and the fourth has another policy."""
    usual, odd = Policy(), Policy(chunk=256)
    servers = [(20, usual), (20, usual), (45, usual), (20, odd)]
    with ExitStack() as stack:
        urls = [stack.enter_context(busy_engine(ms, policy=own)).url for ms, own in servers]
        flags = [word for url in urls for word in ("--url", url)]
        with Terminal(
            "attach", *flags, "--db", f"{home}/fleet.db", size=size, XDG_CONFIG_HOME=home
        ) as terminal:
            terminal.wait_for(r"(?s)(?=.*1 slow)(?=.*▲ .*policy)")
            time.sleep(15)
            for _ in range(sorted(urls).index(urls[2])):
                terminal.press("down")
            terminal.wait_for("Slower than its work explains")
            time.sleep(1)
            save(terminal, to / "servers.svg")


def save(terminal: Terminal, path: Path) -> None:
    assert terminal.text  # reading it brings the screen up to date
    path.write_text(to_svg(terminal.screen), encoding="utf-8")


if __name__ == "__main__":
    main()
