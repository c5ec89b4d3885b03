"""What one client can make the API server and the engine core hold."""

import asyncio
import socket

import psutil
import pytest

from engine_bridge.native.api_server.choices import ChoicesReply
from engine_bridge.native.api_server.prompts import Prompts, TooLong
from engine_bridge.native.api_server.readers import CompletionReader, ReaderOptions
from engine_bridge.native.api_server.replies import GenerationResponse
from engine_bridge.native.api_server.schemas import Completion
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.text.simulated import SimulatedTokenizer
from engine_bridge.step.request import Ending, NewRequest, Token
from tests.engine_bridge.calls import (
    Caller,
    engine_cores,
    eventually,
    refusal,
    stream_events,
)


@pytest.fixture(scope="module")
def _small_queue(start_module_engine, fast_cost):
    return Caller(
        start_module_engine(simulate=fast_cost, max_queued_tokens=20_000, max_num_seqs=64)
    )


@pytest.fixture
def small_queue(_small_queue):
    yield _small_queue
    # A request over the bound passes only when not one token is left in the count.
    eventually(lambda: _small_queue.complete([1] * 10_001, n=2).status_code == 200)


def test_each_choices_prompt_counts_against_the_bound(small_queue):
    with small_queue.open(prompt=[1] * 1000, n=15):
        small_queue.until(running=15)
        reply = small_queue.complete([1] * 1000, n=6)
        assert "max_queued_tokens of 20000" in refusal(reply, 429)["message"]
        assert reply.headers["retry-after"] == "1"
        assert [end.outcome for end in small_queue.endings()[-6:]] == ["rejected"] * 6


def test_a_finished_request_counts_until_its_reply_is_read(small_queue):
    slow = socket.socket()
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    with small_queue.connect() as probe:
        slow.connect(probe.getpeername())
    start = small_queue.status().last_seq
    with small_queue.open(connection=slow, n=64, max_tokens=700, return_token_ids=True):
        eventually(lambda: len(small_queue.endings(start)) == 64)
        refusal(small_queue.complete(), 429)


def test_bodies_on_their_way_in_are_bounded_and_small_ones_pass(small_queue):
    head = (
        b"POST /tokenize HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: 200000\r\n"
    )
    with small_queue.connect() as first:
        first.sendall(head + b"\r\n" + b" " * 150_000)
        small_queue.complete()  # gives the API server time to read that
        eventually(lambda: small_queue.complete(user="u" * 70_000).status_code == 429)
        assert small_queue.complete().status_code == 200
    eventually(lambda: small_queue.complete(user="u" * 200_000).status_code == 200)


def test_a_queued_token_takes_a_few_bytes_and_choices_share_theirs(launch_engine, fast_cost):
    local = launch_engine(simulate=fast_cost, max_num_seqs=1)
    engine, family = Caller(local.url), [psutil.Process(local.pid), *engine_cores(local)]
    with engine.open():
        engine.until(running=1)
        before = sum(process.memory_info().rss for process in family)
        prompt = list(range(1000, 31_000))
        waiting = [engine.open(prompt=prompt, n=n) for n in [1] * 40 + [100]]
        eventually(lambda: arrivals(engine) == 141)
        grown = sum(process.memory_info().rss for process in family) - before
    for connection in waiting:
        connection.close()
    assert grown < 30_000 * (40 * 40 + 100 * 12)


def arrivals(engine):
    return sum(getattr(event, "phase", "") == "arrival" for event in engine.events())


async def test_a_backlog_is_sent_in_slices_with_the_choices_in_turn():
    changed, sent, turns = asyncio.Event(), [], []
    streams = [RequestStream(NewRequest(str(n), [1], 300), changed, True) for n in range(10)]
    for stream in streams:
        stream.tokens = [Token(7)] * 300
        stream.end(Ending(stream.request_id, "length", 1, 300, 0))
    params = Completion(prompt="", stream=True)
    reading = ReaderOptions(tokenizer=SimulatedTokenizer(256))
    readers = [CompletionReader(index, stream, reading) for index, stream in enumerate(streams)]
    reply = GenerationResponse(ChoicesReply("id", "model", params, readers), id)

    async def send(message):
        sent.append(message.get("body", b""))
        asyncio.get_running_loop().call_soon(lambda: turns.append(len(sent)))

    await reply({"type": "http", "headers": []}, asyncio.Event().wait, send)
    assert max(map(len, sent)) < 20_000
    assert len(set(turns)) >= len(sent) - 2  # others ran after each slice
    events = stream_events(b"".join(sent).decode())
    assert [event["choices"][0]["index"] for event in events] == list(range(10)) * 300


class FewTokens(SimulatedTokenizer):
    def encode(self, text, special_tokens=True):
        return [1]


async def test_a_huge_text_of_few_tokens_is_not_read_whole():
    with pytest.raises(TooLong, match="has 5000000 characters"):
        await Prompts(FewTokens(256), 256, 65_536).of_text(" " * 5_000_000)
