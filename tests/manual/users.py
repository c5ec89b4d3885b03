"""What stands in for the reader's own traffic: chats, a long document now and then, and a flood."""

import asyncio
import itertools
import random
import threading
from contextlib import contextmanager, suppress

import httpx

REQUESTS_A_SECOND = 6
MOST_REQUESTS = 3000


def request(draw, number):
    """A request's name, tenant, prompt tokens and output tokens."""
    if number % 4 == 3:
        return f"doc-{number}", "search", draw.randrange(4000, 8000), draw.randrange(20, 60)
    return f"chat-{number}", "chat", draw.randrange(50, 600), draw.randrange(80, 240)


async def send(client, draw, name, user, prompt_tokens, output_tokens):
    body = {"prompt": draw.choices(range(2000, 9000), k=prompt_tokens), "user": user}
    body |= {"max_tokens": output_tokens, "ignore_eos": True}
    await client.post("/v1/completions", json=body, headers={"X-Request-Id": name})


def connect(url):
    return httpx.AsyncClient(base_url=url, timeout=None, limits=httpx.Limits(max_connections=None))


async def arrive(url, seed, stop):
    draw, sent = random.Random(seed), []
    async with connect(url) as client:
        for number in range(MOST_REQUESTS):
            sent.append(asyncio.create_task(send(client, draw, *request(draw, number))))
            await asyncio.sleep(draw.expovariate(REQUESTS_A_SECOND))
            if stop.is_set():
                break
        for each in sent:
            each.cancel()
            with suppress(asyncio.CancelledError):
                await each


@contextmanager
def users_of(url, seed=0):
    stop = threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(arrive(url, seed, stop)))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def flood(url, requests=200):
    """One more tenant sends all its requests at once, and waits for the replies."""

    async def all_at_once():
        draw = random.Random(1)
        async with connect(url) as client:
            jobs = (send(client, draw, f"job-{n}", "batch", 200, 40) for n in range(requests))
            await asyncio.gather(*jobs)

    asyncio.run(all_at_once())


def write_trace(path, requests=600, rate=30):
    draw = random.Random(0)
    times = itertools.accumulate(draw.expovariate(rate) for _ in range(requests))
    rows = [(round(time, 3), *request(draw, number)[2:]) for number, time in enumerate(times)]
    lines = [("arrived_at", "prompt_tokens", "output_tokens"), *rows]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
