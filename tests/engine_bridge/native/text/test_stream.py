import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_bridge.native.text.detokenizer import Detokenizer
from engine_bridge.native.text.simulated import SimulatedTokenizer
from engine_bridge.native.text.stream import TextStream
from engine_bridge.step.request import Detokenizing, NewRequest, Sampling
from tests.engine_bridge.native.text.kinds import byte_level, saved, sentence_piece

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
TEXTS = st.text("ab é世🙂\n", max_size=24)


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def tokenizer(request, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("tokenizer"), request.param()
    made.add_special_tokens(["<end>", "<start>"])
    return saved(folder, made)


def text_stream(tokenizer, stop, stop_tokens=(), **rules):
    sampling = Sampling(stop_tokens=frozenset(stop_tokens))
    request = NewRequest("", tokenizer.encode("b"), 99, sampling, stop=tuple(stop))
    request.detokenizing = Detokenizing(**rules)
    return TextStream(tokenizer, request)


def streamed(stream, tokens):
    pieces = []
    for token in tokens:
        pieces.append(stream.push(token))
    return pieces, "".join(pieces) + stream.flush()


def stopped(stream, tokens):
    """The text of each token that is used, as the API server reads them."""
    pieces = []
    for number, token in enumerate(tokens, 1):
        pieces.append(stream.push(token) if number < len(tokens) else stream.finish(token))
        if stream.stopped:
            break
    return pieces


@seeded
@given(prompt=TEXTS, texts=st.lists(TEXTS, max_size=3))
def test_pieces_add_up_to_the_text_and_never_show_half_a_character(tokenizer, prompt, texts):
    output = tokenizer.encode("<end>".join(texts))
    pieces, text = streamed(Detokenizer(tokenizer, tokenizer.encode(f"b{prompt}")), output)
    assert "".join(pieces) == text == "".join(texts)


def test_an_output_cut_amid_a_character_says_so(tokenizer):
    _, text = streamed(Detokenizer(tokenizer, tokenizer.encode("b")), tokenizer.encode("a世")[:-1])
    assert text.rstrip("\ufffd") == "a" != text


def test_endless_broken_bytes_cost_the_same_for_each_token(tokenizer, monkeypatch):
    decode, lengths = tokenizer.decode, []
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, special_tokens: lengths.append(len(ids)) or decode(ids)
    )
    tokens = tokenizer.encode("世")[-1:] * 500 + tokenizer.encode("<end>") * 500
    _, text = streamed(
        Detokenizer(tokenizer, tokenizer.encode("b")), tokens + tokenizer.encode("a")
    )
    assert text == "\ufffd" * 500 + "a"
    assert max(lengths) < 20


@seeded
@given(text=TEXTS, stops=st.lists(st.text("ab é", min_size=1, max_size=3), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string_on_the_token_that_ends_it(tokenizer, text, stops):
    prompt, tokens = tokenizer.encode("b"), tokenizer.encode(text)
    stream = text_stream(tokenizer, stops)
    given_out = "".join(pieces := stopped(stream, tokens))
    found = [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]
    assert (given_out, stream.stopped) == (text[: min(found)[1]] if found else text, bool(found))
    before = streamed(Detokenizer(tokenizer, prompt), tokens[: len(pieces) - 1])[1]
    assert not any(stop in before for stop in stops)


def test_only_what_could_start_a_stop_string_is_held_back(tokenizer):
    pieces = stopped(text_stream(tokenizer, ["\n\nb"]), tokenizer.encode("b\n\n\na\n"))
    assert pieces == ["b", "", "", "\n", "\n\na", "\n"]


SHOWN, KEPT = {"skip_special_tokens": False}, {"include_stop": True}
SPECIAL_STOPS = {
    "a special token": ("a<start>b", "<start>", {}, "a", True),
    "one amid text": ("a\n<start>a\n<start>ba", "\n<start>b", {}, "a\na", True),
    "two of them": ("a<end>a<end><start>b", "<end><start>", {}, "aa", True),
    "one that is never completed": ("a<start>", "<start>b", {}, "a", False),
    "a part of a skipped one": ("a<start>b", "start", {}, "ab", False),
    "text around a skipped one": ("ba<start>ba", "ab", {}, "b", True),
    "a shown one": ("a<end>a<start>b", "start", SHOWN, "a<end>a<", True),
    "a kept stop": ("a<start>ba", "<start>b", KEPT, "ab", True),
    "a stop token that completes it": ("a\n<end>", "\n<end>", {"stop_tokens": [260]}, "a", True),
}


@pytest.mark.parametrize(
    ("output", "stop", "rules", "text", "stops"), SPECIAL_STOPS.values(), ids=SPECIAL_STOPS
)
def test_a_stop_string_may_name_special_tokens(tokenizer, output, stop, rules, text, stops):
    stream = text_stream(tokenizer, [stop], **rules)
    assert ("".join(stopped(stream, tokenizer.encode(output))), stream.stopped) == (text, stops)


def test_a_special_tokens_name_also_stops_when_it_is_spelt_out(tokenizer):
    tokens = tokenizer.encode("a<start>b<st") + tokenizer.encode("art>aa")
    assert "".join(stopped(text_stream(tokenizer, ["<start>a"]), tokens)) == "ab"


@pytest.fixture(scope="module")
def simulated():
    return SimulatedTokenizer(32_000)


def test_every_simulated_token_gives_text_at_once(simulated):
    assert all(Detokenizer(simulated, [1]).push(token) for token in range(32_000))


@seeded
@given(text=st.text())
def test_simulated_text_comes_back_as_it_went_in(simulated, text):
    tokens = simulated.encode(text + " zzz")
    assert simulated.decode(tokens) == text + " zzz"
    assert max(tokens) < 32_000


@pytest.mark.parametrize(
    ("opening", "text", "stop", "expected"),
    [
        ("<think>", "\n<think>a END</think>\n\nb END c", "END", "\n<think>a END</think>\n\nb "),
        ("", "a\nb</think>\n\nc\nd", "\n", "a\nb</think>\n\nc"),
        ("<think>", "<think>a</think>b<c", "<", "<think>a</think>b"),
        ("<think>", "<thing> a", "th", "<"),
        ("<think>", "<think>a END</thi", "END", "<think>a END</thi"),
    ],
)
def test_stop_strings_apply_to_the_answer_alone(tokenizer, opening, text, stop, expected):
    stream = text_stream(tokenizer, [stop], reasoning=(opening, "</think>"))
    assert "".join(stopped(stream, tokenizer.encode(text, False))).lstrip(" ") == expected
