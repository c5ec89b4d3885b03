"""Prefix records, from an engine's hashes to the tree that is read from the history."""

import random

import msgspec
import pytest
from pydantic import SecretStr

from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_hashes import PrefixHasher
from engine_bridge.telemetry.prefix_index import PrefixIndex
from storage.inspect.prefixes import admitted_requests, shared_prefixes, sources
from tests.storage.made import boot, record, request, rows


class Server:
    def __init__(self, secret="a secret that they share", **index):
        self.index, self.events = PrefixIndex(HashKey(SecretStr(secret)), **index), []

    def admit(self, prompt, time, extras=()):
        name, hasher = f"r{len(self.events)}", PrefixHasher()

        def event(phase, **fields):
            self.events.append(request(phase, name, time, prompt_tokens=len(prompt), **fields))
            self.index.add(self.events[-1])
            return self.events[-1]

        def finish(reply):
            event("first_token", output_tokens=1)
            hashes = hasher.reply(prompt + reply, len(prompt), len(reply))
            event("end", output_tokens=len(reply), outcome="stop", prefix=hashes)

        event("arrival")
        admission = event("admission", prefix=hasher.prompt(prompt, len(prompt), extras))
        return admission.reusable_tokens, finish

    def serve(self, prompt, reply=(1,), time=0, extras=()):
        reusable, finish = self.admit(prompt, time, extras)
        finish(list(reply))
        return reusable


def text(draw, count):
    return draw.choices(range(150_000), k=count)


def common(first, second):
    differ = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differ, min(len(first), len(second)))


def traffic(count):
    """Prompts that continue, cut short or repeat earlier ones, and what each shares."""
    draw, computed = random.Random(0), [[]]
    for _ in range(count):
        earlier = draw.choice(computed[-12:])
        kept = draw.choice([len(earlier), len(earlier), draw.randint(0, len(earlier))])
        prompt = earlier[:kept] + text(draw, draw.choice([0, 3, 200, 1500])) or [5]
        reply = text(draw, draw.randint(1, 90))
        yield prompt, reply, max(common(prompt, c) for c in computed) // 16 * 16
        computed.append(prompt + reply[:-1])


def shares_of(history, *servers, first_seq=1):
    spans = [record(history, each.events)[1] for each in servers]
    spans = [type(span)(span.boot_id, first_seq, span.last_seq) for span in spans]
    return shared_prefixes(admitted_requests(history, spans), across_boots=True)


def test_one_servers_shares_are_exact_to_a_block(history):
    server, made = Server(), list(traffic(120))
    for time, (prompt, reply, _) in enumerate(made):
        server.serve(prompt, reply, time)
    shares = shares_of(history, server)
    assert [share.tokens for share in shares] == [shared for _, _, shared in made]
    for index, (prompt, _, shared) in enumerate(made):
        parts = [(made[at][0] + made[at][1])[a:b] for at, a, b in sources(shares, index)]
        assert [token for part in parts for token in part] == prompt[:shared]
    assert rows(history, "SELECT reusable_tokens FROM requests ORDER BY arrived_at") == [
        (min(shared, (len(prompt) - 1) // 16 * 16),) for prompt, _, shared in made
    ]


def test_a_prefix_is_not_reusable_until_it_is_computed():
    server, prompt = Server(), text(random.Random(0), 400)
    server.serve(prompt[:100])
    _, finish = server.admit(prompt[:300], 0)
    assert server.admit(prompt, 0)[0] == 96
    finish([1])
    assert server.admit(prompt, 0)[0] == 288


def test_a_salt_or_an_image_ends_what_is_shared():
    server, prompt = Server(), text(random.Random(0), 401)
    cases = [[], [(0, "salt a")], [(0, "salt b")], [(200, "media a")], [(200, "media b")]]
    assert [server.serve(prompt, extras=each) for each in cases] == [0, 0, 0, 192, 192]
    assert [server.serve(prompt, extras=each) for each in cases] == [400] * 5


@pytest.mark.parametrize("same_key", [True, False])
def test_a_session_is_followed_across_servers_only_under_one_key(history, same_key):
    draw, servers = random.Random(0), [Server(), Server() if same_key else Server("another " * 2)]
    prompt, lengths = text(draw, 20_000), []
    for turn in range(2):
        servers[turn].serve(prompt, reply := text(draw, 300), turn)
        lengths.append(len(prompt) + 299)
        prompt = prompt + reply + text(draw, 700)
    found = shares_of(history, *servers)[1].tokens
    assert lengths[0] - 350 < found <= lengths[0] if same_key else found == 0


def test_requests_share_what_was_computed_before_the_recording(history):
    server, draw = Server(), random.Random(0)
    system = text(draw, 1000)
    for time in range(4):
        server.serve(system + text(draw, 300), time=time)
    assert [each.tokens for each in shares_of(history, server, first_seq=5)] == [0, 992, 992]


def test_nothing_of_a_record_is_the_same_under_another_key():
    prompt, records = text(random.Random(0), 5000), []
    for server in (Server(), Server("another " * 2)):
        server.serve(prompt[:4000], prompt[4000:])
        records.append(b"".join(event.prefix or b"" for event in server.events)[12:])
    first, second = records
    assert not any(first[at : at + 4] in second for at in range(len(first) - 3))


def test_a_long_prompts_record_takes_under_300_bytes_of_the_file(history):
    draw, server = random.Random(0), Server()
    prompt = text(draw, 104_000)
    for number in range(300):
        server.serve([number, *prompt[: draw.randint(96_000, 104_000)]], prompt[:500])

    def growth(events):
        before = history.database.value("PRAGMA page_count")
        record(history, events, source=boot(str(before)))
        pages = history.database.value("PRAGMA page_count") - before
        return pages * history.database.value("PRAGMA page_size")

    bare = [msgspec.structs.replace(e, prefix=None, reusable_tokens=None) for e in server.events]
    assert 100 < (growth(server.events) - growth(bare)) / 300 <= 300


def test_the_index_forgets_the_least_recently_used_prefix():
    draw, server = random.Random(0), Server(max_bytes=20_000)
    often, once = text(draw, 1601), text(draw, 1601)
    server.serve(once)
    for _ in range(30):
        server.serve(often)
        server.serve(text(draw, 1600))
    assert (server.serve(often), server.serve(once)) == (1600, 0)
