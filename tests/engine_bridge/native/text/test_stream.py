import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from engine_bridge.native.text.loading import load_tokenizer
from engine_bridge.native.text.simulated import SimulatedTokenizer
from engine_bridge.native.text.stream import Detokenizer, TextStream

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
TEXTS = st.text("ab é世🙂\n", max_size=24)


def byte_level():
    """As GPT-2, Llama 3 and Qwen. One token ends a character and starts the next."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġa", "©Ã"]
    merges = [("a", "b"), ("Ġ", "a"), ("©", "Ã")]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece():
    """As Llama 2 and Mistral: a text's first space is dropped, and rare characters are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def tokenizer(request, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("tokenizer"), request.param()
    made.add_special_tokens(["<end>"])
    made.save(str(folder / "tokenizer.json"))
    return load_tokenizer(str(folder), 0)


def streamed(stream, tokens):
    pieces = []
    for token in tokens:
        pieces.append(stream.push(token))
        if getattr(stream, "stopped", False):
            break
    return pieces, "".join(pieces) + stream.flush()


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
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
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
    stream = TextStream(tokenizer, prompt, stops)
    pieces, given_out = streamed(stream, tokens)
    found = [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]
    assert (given_out, stream.stopped) == (text[: min(found)[1]] if found else text, bool(found))
    before = streamed(Detokenizer(tokenizer, prompt), tokens[: len(pieces) - 1])[0]
    assert not any(stop in "".join(before) for stop in stops)


def test_only_what_could_start_a_stop_string_is_held_back(tokenizer):
    stream = TextStream(tokenizer, tokenizer.encode("b"), ["\n\nb"])
    pieces, _ = streamed(stream, tokenizer.encode("b\n\n\na\n"))
    assert pieces == ["b", "", "", "\n", "\n\na", ""]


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
