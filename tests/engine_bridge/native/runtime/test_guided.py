"""Structured output through the whole engine, on a model that knows nothing of JSON."""

import json
import re
import signal
from concurrent.futures import Future
from dataclasses import replace

import jsonschema
import psutil
import pytest
from tokenizers import Tokenizer, models

from engine_bridge.checkpoint.vocabulary import read_tokenizer
from engine_bridge.native.grammar.constraints import Constraint, grammar_of, translated
from engine_bridge.native.grammar.guides import GuideMaker
from engine_bridge.native.grammar.workers import Workers
from engine_bridge.protocol.errors import BadInput
from engine_bridge.step.guide import GrammarFailed
from engine_bridge.step.request import NewRequest, Sampling
from tests.engine_bridge.native.runtime.serving import mostly_right, serve_all, start, switch
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint
from tests.engine_bridge.native.schemas import SCHEMAS

END = 0  # it also spells "!"


class Rig:
    def __init__(self, folder):
        self.tokenizer = read_tokenizer(folder)
        self.guides = GuideMaker(self.tokenizer, 256, {END})
        self.engine = start(folder, dtype="auto", kv_tokens=1024, draft_tokens=3)
        self.engine.scheduler.costs.draft_price = lambda *_: 0.0

    def request(self, number, constraint, favoured='"]}', max_tokens=120, **sampling):
        """A bias toward closing marks lets most random replies end."""
        bias = tuple((token, 4.0) for token in self.tokenizer.encode(favoured).ids)
        plain = Sampling(1.0, seed=number, stop_tokens=frozenset({END}), logit_bias=bias)
        grammar = constraint and grammar_of(constraint)
        return NewRequest(
            str(number), [number, 7], max_tokens, replace(plain, grammar=grammar, **sampling)
        )

    def serve(self, requests, **policy):
        switch(self.engine, **policy)
        return serve_all(self.engine, requests, self.guides.start)

    def texts(self, served):
        return [self.tokenizer.decode([t for t in each if t != END]) for each in served.outputs]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(save_checkpoint(tmp_path_factory.mktemp("model"), CONFIGS["llama"]))


def test_200_seeded_replies_validate_unless_they_are_cut(rig):
    schemas = [SCHEMAS[number % len(SCHEMAS)] for number in range(200)]
    requests = [rig.request(n, Constraint.json_schema(each)) for n, each in enumerate(schemas)]
    served = rig.serve(requests, overlap=True)
    assert set(served.outcomes) <= {"stop", "length"}
    assert served.outcomes.count("stop") > 170
    for schema, text, outcome in zip(schemas, rig.texts(served), served.outcomes, strict=True):
        if outcome == "stop":
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    # Under async scheduling, a last step may hold only requests that have just ended.
    assert sum(bool(step.mask_ms) for step in served.steps) > 0.9 * len(served.steps)


def test_overlap_preemptions_and_drafts_change_nothing(rig, monkeypatch):
    if rig.engine.executor.info.kernels != "cpu":
        pytest.skip("only the CPU kernels give the same logits in any batch")
    constraints = [*map(Constraint.json_schema, SCHEMAS), *[Constraint.regex("[a-f]{110}")] * 12]
    requests = [rig.request(n, each) for n, each in enumerate([*constraints, None])]
    monkeypatch.setattr(rig.engine.executor, "guesser", lambda request: lambda count: None)
    expected = rig.serve(requests)
    monkeypatch.setattr(rig.engine.executor, "guesser", mostly_right(expected.outputs))
    monkeypatch.setattr(type(rig.engine.scheduler.admission), "MOST_EXPECTED", 0)
    for overlap in (False, True):
        served = rig.serve(requests, overlap=overlap, chunk=16, admission="estimate")
        assert (served.outputs, served.outcomes) == (expected.outputs, expected.outcomes)
        assert served.total("retracted") > 0
        assert 100 < served.total("accepted_tokens") < served.total("draft_tokens")


KINDS = {
    "regex": (Constraint.regex(r"[0-9]{2}/é+x"), r"[0-9]{2}/é+x"),
    "choice": (Constraint.choice(['a"b', "😀", "c\nd"]), 'a"b|😀|c\nd'),
    "GBNF": (Constraint.grammar('root ::= "(" root ")" | "x"'), r"\(*x\)*"),
    "Lark": (Constraint.grammar('start: "go " /[NS]/'), "go [NS]"),
    "JSON inside text": (
        Constraint.lark('start: "<call>" body "</call>"\nbody: %json {"enum": [1, 2]}'),
        "<call>[12]</call>",
    ),
}


@pytest.mark.parametrize(("constraint", "pattern"), KINDS.values(), ids=KINDS)
def test_each_kind_of_constraint_is_kept(rig, constraint, pattern):
    served = rig.serve([rig.request(number, constraint, "x") for number in range(8)])
    assert set(served.outcomes) == {"stop"}
    assert all(re.fullmatch(pattern, text) for text in rig.texts(served))


def test_a_model_that_prefers_whitespace_still_ends(rig):
    request = rig.request(0, Constraint.json_schema(SCHEMAS[4]), temperature=0.0)
    spaces = rig.tokenizer.encode(" \n\t\r").ids
    request.sampling = replace(request.sampling, logit_bias=tuple((t, 100.0) for t in spaces))
    assert rig.serve([request]).outcomes == ["stop"]


def test_stopping_is_put_off_only_while_the_grammar_allows_more(rig):
    eager = {"constraint": Constraint.regex("a{1,6}"), "favoured": "", "temperature": 0.0}
    eager["logit_bias"] = ((END, 100.0),)
    requests = [rig.request(n, min_tokens=least, **eager) for n, least in enumerate((0, 3, 50))]
    requests.append(rig.request(3, stop_tokens=frozenset(), **eager))
    requests[3].ignore_eos = True
    served = rig.serve(requests)
    assert rig.texts(served) == ["a", "aaa", "a" * 6, "a" * 6]
    assert set(served.outcomes) == {"stop"}


def test_others_run_while_a_grammar_compiles_and_it_can_be_cancelled(rig):
    engine, never = rig.engine, Future()
    switch(engine)
    engine.add_guided(rig.request(0, Constraint.json_object()), never)
    engine.add(rig.request(1, None, max_tokens=1))
    assert [each.request_id for each in engine.step().endings] == ["1"]
    assert not engine.step().endings
    assert not engine.idle
    engine.cancel("0")
    assert [each.outcome for each in engine.step().endings] == ["cancelled"]
    assert engine.idle
    phases = [e.phase for e in engine.take_events() if getattr(e, "request_id", "") == "0"]
    assert phases == ["arrival", "end"]


def test_a_grammar_that_fails_ends_its_own_request_alone(rig):
    unknown = Constraint.grammar("start: <[9999]>")
    ambiguous = Constraint.grammar("start: a\na: a a a | a a | /[a-z ]/")
    constraints = [unknown, ambiguous, Constraint.regex("x{3}")]
    requests = [rig.request(n, each, max_tokens=900) for n, each in enumerate(constraints)]
    requests[1].ignore_eos = True
    served = rig.serve(requests, overlap=True)
    assert served.outcomes == ["rejected", "rejected", "stop"]
    assert "the grammar cannot be used" in served.errors[0]
    assert "make it less ambiguous" in served.errors[1]


def test_late_masks_change_no_reply(rig, monkeypatch):
    if rig.engine.executor.info.kernels != "cpu":
        pytest.skip("only the CPU kernels give the same logits in any batch")
    constraints = [*map(Constraint.json_schema, SCHEMAS[:6] * 2), None]
    requests = [rig.request(n, each, max_tokens=30) for n, each in enumerate(constraints)]
    expected = rig.serve(requests)
    monkeypatch.setattr(rig.engine.executor, "guesser", mostly_right(expected.outputs))
    monkeypatch.setattr("engine_bridge.core.guided.MASK_WAIT_S", 0.0)
    for overlap in (False, True):
        served = rig.serve(requests, overlap=overlap)
        assert (served.outputs, served.outcomes) == (expected.outputs, expected.outcomes)
        assert served.total("retracted") > 0


def started(rig, name, pattern):
    """Start a request with a new grammar. Returns the worker's process, once that has answered."""
    before = set(psutil.Process().children(recursive=True))
    request = rig.request(name, Constraint.regex(pattern), max_tokens=60)
    guide = rig.guides.start(request)
    guide.result()
    rig.engine.add_guided(request, guide)
    return max(set(psutil.Process().children(recursive=True)) - before, key=lambda each: each.pid)


@pytest.mark.parametrize("fault", [signal.SIGSEGV, signal.SIGSTOP])
def test_a_worker_that_crashes_or_hangs_costs_only_its_request(rig, fault):
    switch(rig.engine)
    worker = started(rig, 0, f"[a-z]{{{20 + fault}}}")
    started(rig, 1, f"[0-9]{{{fault}}}")
    worker.send_signal(fault)
    endings = {}
    while "1" not in endings:
        endings |= {each.request_id: each for each in rig.engine.step().endings}
    assert endings["1"].outcome == "stop"
    if fault == signal.SIGSTOP:
        assert "0" not in endings
        worker.resume()
    while not rig.engine.idle:
        endings |= {each.request_id: each for each in rig.engine.step().endings}
    assert endings["0"].outcome == ("stop" if fault == signal.SIGSTOP else "rejected")


def test_all_choices_share_one_compilation(rig, monkeypatch):
    jobs, submit = [], Workers.submit
    requests = [rig.request(n, Constraint.regex("once")) for n in range(20)]
    monkeypatch.setattr(Workers, "submit", lambda *given: jobs.append(1) or submit(*given))
    assert rig.texts(rig.serve(requests)) == ["once"] * 20
    assert len(jobs) == 1


def test_a_schema_that_only_refers_to_itself_is_refused(rig):
    with pytest.raises(GrammarFailed, match="nothing matches it"):
        rig.guides.start(rig.request(0, Constraint.json_schema({"$ref": "#"}))).result()


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_grammars(rig):
    guides = GuideMaker(Tokenizer(models.WordLevel({"a": 0}, "a")), 1, {0})
    with pytest.raises(GrammarFailed, match="cannot read this model's tokenizer"):
        guides.start(rig.request(0, Constraint.json_object())).result()


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


BAD = {
    "a type": (lambda: Constraint.json_schema({"type": "text"}), "Invalid type: text"),
    "a keyword": (lambda: Constraint.json_schema({"uniqueItems": True}), "uniqueItems"),
    "false": (lambda: Constraint.json_schema(False), "nothing matches"),
    "too deep": (lambda: Constraint.json_schema(nested(200)), "recursion limit"),
    "too long": (lambda: Constraint.regex("a" * 1_100_000), "more than the limit of 1048576"),
    "a regex": (lambda: Constraint.regex("(a"), "regex cannot be used.*unclosed group"),
    "a surrogate": (lambda: Constraint.choice(["\ud800"]), "surrogates not allowed"),
    "no choice": (lambda: Constraint.choice([]), "empty"),
    "a rule": (lambda: Constraint.grammar("root ::= missing"), "missing"),
}


@pytest.mark.parametrize(("make", "cause"), BAD.values(), ids=BAD)
async def test_a_bad_constraint_is_refused_with_its_cause(make, cause):
    with pytest.raises(BadInput, match=cause):
        await translated(make())
