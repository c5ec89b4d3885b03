import pickle

import pytest

from engine_bridge.native.engine_core.wire import Abort, BrokenLink, Codec, Command
from engine_bridge.step.request import NewRequest, Sampling

COMMANDS = [
    NewRequest("a", [1, 2], 3, Sampling(stop_tokens=frozenset({7})), stop=("x",)),
    Abort("a"),
]


def frames(key, at_api_server=True):
    codec = Codec(Command, key, at_api_server=at_api_server)
    return [codec.encode(command) for command in COMMANDS]


@pytest.mark.parametrize("key", [b"", b"secret"])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_messages_arrive_whole_however_the_bytes_are_split(key, size):
    data, codec = b"".join(frames(key)), Codec(Command, key, at_api_server=False)
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert [message for piece in pieces for message in codec.decode(piece)] == COMMANDS


FIRST, SECOND = frames(b"secret")
UNSOUND = {
    "another key": frames(b"guess")[0],
    "no key": frames(b"")[0],
    "altered": FIRST.replace(b"\xa1a", b"\xa1b"),
    "repeated": FIRST + FIRST,
    "out of order": SECOND,
    "sent back": frames(b"secret", at_api_server=False)[0],
    "endless": b"\xff\xff\xff\xff",
}


@pytest.mark.parametrize("data", UNSOUND.values(), ids=UNSOUND)
def test_a_sealed_link_takes_only_its_peers_next_frame(data):
    with pytest.raises(BrokenLink):
        list(Codec(Command, b"secret", at_api_server=False).decode(data))


def test_a_pickle_is_not_a_message():
    body = pickle.dumps(COMMANDS[1])
    with pytest.raises(BrokenLink):
        list(Codec(Command, at_api_server=False).decode(len(body).to_bytes(4) + body))
