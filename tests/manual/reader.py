"""A reader who types a page's commands, with simulated servers in place of GPUs."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack

import httpx

from benchmarks.console.terminal import Terminal
from engine_bridge.protocol.errors import ExitCode
from tests.engine_bridge.calls import eventually, free_port
from tests.manual.pages import ROOT, examples, missing

# These need an installer, a cluster or a vLLM; the other test targets cover them.
NOT_TYPED = re.compile(r"(make|pip|docker|kubectl) |stepdeck doctor --vllm ")
SIMULATED = {
    r"--vllm \S+ --model \S+": "--simulate h100-dense --chunk 8192",
    r" -- --": " --",
    r"^stepdeck serve\b(?!.*--simulate)": "stepdeck serve --simulate h100-dense",
}
SHORTENED = {r"--live --duration \S+": "--live --duration 8s --slice 1"}
_READY = {"serve": "Serving ", "record": "Recording "}
_VERDICTS = (ExitCode.OK, ExitCode.FAILED, ExitCode.INCONCLUSIVE)


class Reader(ExitStack):
    """Has a folder, a history and ports of its own. Leaving it stops what it started."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.replacements = SIMULATED | SHORTENED
        self.ports = {port: str(free_port()) for port in ("8470", "8001", "8002", "8003", "9464")}
        self.variables = {
            "STEPDECK_PORT": self.ports["8470"],
            "STEPDECK_DB": str(folder / "history.db"),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "PYTHONPATH": str(ROOT),
        }

    def url(self, port="8470"):
        return f"http://127.0.0.1:{self.ports[port]}"

    def follow(self, page, before=None):
        """`before` maps a command's start to what the world must do before it is first typed."""
        before = dict(before or {})
        for example in examples(page):
            for start in [start for start in before if example.command.startswith(start)]:
                before.pop(start)()
            if not NOT_TYPED.match(example.command):
                self.check(example, *self.type(example.command))
        assert not before, f"{page.name} no longer has these commands"

    def check(self, example, code, output):
        story = f"`{example.command}` exited with {code}:\n{output}"
        is_test = example.command.startswith(("stepdeck ab", "stepdeck compare", "stepdeck run"))
        if example.shown.startswith("stepdeck: "):
            assert code != ExitCode.OK, story
        else:  # a few seconds on a loaded machine may give any verdict
            assert code in (_VERDICTS if is_test else [ExitCode.OK]), story
        exact = "--simulate" in example.command
        shown = example.shown
        if is_test and not exact and "Deciding metrics" not in output:
            shown = shown.partition("\n")[0]
        stale = missing(shown, output, exact)
        assert not stale, f"the page shows {stale}, but {story}"

    def type(self, command):
        """The exit code and the output."""
        for pattern, replacement in self.replacements.items():
            command = re.sub(pattern, replacement, command)
        command = re.sub(r"(?<=[: ])\d{4}\b", lambda n: self.ports.get(n[0], n[0]), command)
        match shlex.split(command):
            case ["export", *assignments]:
                self.variables |= dict(each.split("=", 1) for each in assignments)
                return 0, ""
            case ["curl", "-s", address, "|", "grep", word]:
                lines = httpx.get(f"http://{address}").text.splitlines()
                found = [line for line in lines if word in line]
                return int(not found), "\n".join(found)
            case ["stepdeck", "attach", *arguments]:
                return self._attach(arguments), ""
            case ["stepdeck", name, *arguments] if name in _READY:
                return 0, self._leave_running(name, [a for a in arguments if a != "&"])
            case ["stepdeck", *arguments]:
                with self._start(arguments, subprocess.PIPE) as process:
                    output, _ = process.communicate()
                return process.returncode, output
        raise AssertionError(f"the test does not know how to type `{command}`")

    def _start(self, arguments, output):
        return subprocess.Popen(
            [sys.executable, "-m", "console", *arguments],
            cwd=self.folder,
            env=os.environ | self.variables | {"COLUMNS": "100"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _leave_running(self, name, arguments):
        log = self.folder / f"{name}-{len(list(self.folder.glob('*.log')))}.log"
        with log.open("w") as file:
            process = self._start([name, *arguments], file)
        self.callback(process.wait)
        self.callback(process.send_signal, signal.SIGTERM)
        eventually(lambda: _READY[name] in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return log.read_text()

    def _attach(self, arguments):
        with Terminal("attach", *arguments, **self.variables) as terminal:
            terminal.wait_for(r"rec \d")
            terminal.press("q")
            return terminal.process.wait(60)
