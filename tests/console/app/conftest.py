"""The console under Textual's pilot, on real engines and a real history file."""

import asyncio
import json
import re
import time
from contextlib import asynccontextmanager, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx
import pytest

from console.screens.app import ConsoleApp
from console.session.live import LiveFeed, attach_feed
from console.session.settings import load_settings
from console.session.workspace import Workspace, open_replay

PATIENCE_S = 120


class Operator:
    """Presses keys, and reads the screen as a person would."""

    def __init__(self, pilot):
        self.pilot, self.app, self.workspace = pilot, pilot.app, pilot.app.workspace

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (found := condition()):
            assert self.app.is_running, "the console ended"
            assert time.monotonic() < deadline, f"waited in vain:\n{self.text}"
            await asyncio.sleep(0.03)
        return found

    async def sees(self, pattern):
        return await self.until(lambda: re.search(pattern, self.text))

    async def loses(self, pattern):
        await self.until(lambda: not re.search(pattern, self.text))

    async def press(self, *keys, then=None):
        await self.pilot.press(*keys)
        return await self.sees(then) if then else None

    async def answer(self, text):
        """Replace what the open prompt holds."""
        await self.sees("enter ok")
        self.app.screen.query_one("Input").value = text

    async def click(self, words, times=1):
        rows = self.text.split("\n")
        y = next(y for y, row in enumerate(rows) if words in row)
        await self.pilot.click(offset=(rows[y].index(words), y), times=times)


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("NO_COLOR", raising=False)
    return tmp_path / "history.db"


@pytest.fixture
def console(db):
    """Opens it on URLs, on a stored run, or with engine flags on an engine of its own."""

    @asynccontextmanager
    async def opened(url=None, *, run=None, at=None, size=(80, 24), read_only=False, **flags):
        settings = load_settings(db=db, url=url, **flags)
        if run:
            feed = open_replay(settings, run, at)
        else:
            feed = attach_feed(settings) if url else LiveFeed(settings, launch=True)
        workspace = Workspace(settings, feed, read_only=read_only)
        try:
            async with ConsoleApp(workspace).run_test(size=size, notifications=True) as pilot:
                yield Operator(pilot)
        finally:
            workspace.close()
        assert not any(source.feed.failure for source in workspace.sources)

    return opened


class Clients:
    @contextmanager
    def decoding(self, url, name, tokens=100_000):
        """A request that has had its first token, and decodes until the block ends."""
        body = {"prompt": [5] * 8, "max_tokens": tokens, "stream": True, "ignore_eos": True}
        options = {"json": body, "headers": {"X-Request-Id": name}, "timeout": PATIENCE_S}
        with httpx.stream("POST", f"{url}/v1/completions", **options) as response:
            lines = response.iter_lines()
            next(lines)
            yield

    @contextmanager
    def waiting(self, url, prompt):
        """A request that has been sent, and is given up when the block ends."""
        body = json.dumps({"prompt": [6] * prompt, "max_tokens": 1})
        with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            yield

    def complete(self, url, name, prompt=8, tokens=2, **fields):
        cold = [len(name) + prompt % 1000 + ord(name[-1])] * prompt
        body = {"prompt": cold, "max_tokens": tokens, "ignore_eos": True, **fields}
        options = {"json": body, "headers": {"X-Request-Id": name}, "timeout": PATIENCE_S}
        httpx.post(f"{url}/v1/completions", **options).raise_for_status()


@pytest.fixture(scope="session")
def clients():
    return Clients()
