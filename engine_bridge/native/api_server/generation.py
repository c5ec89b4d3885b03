"""Turns the parameters of a completion or a chat into engine requests."""

import asyncio
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from msgspec import Struct

from engine_bridge.control.errors import ApiError
from engine_bridge.control.tenants import check_priority
from engine_bridge.native.api_server.grammars import read_format, reply_grammar
from engine_bridge.native.api_server.logprobs import LogprobWriter
from engine_bridge.native.api_server.prompts import Prompts, TooLong
from engine_bridge.native.api_server.readers import ReaderOptions
from engine_bridge.native.api_server.schemas import Chat, Completion, Generation, invalid
from engine_bridge.native.api_server.tools import Toolset, read_toolset
from engine_bridge.native.replicas.replica_set import QueueFull, ReplicaSet
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.text.parser import ReplyFormat
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import recorded_user
from engine_bridge.step.request import Detokenizing, Grammar, NewRequest, Sampling

COMPLETION_TOKENS = 16  # OpenAI's default
SIMULATED_CHAT_TOKENS = 256  # a simulated model never stops by itself
MAX_PROMPT_LOGPROBS = 2**21  # in one reply; each takes the API server about 170 bytes


class Arrival(Struct, frozen=True):
    """An HTTP request's ids and arrival time."""

    reply_id: str
    client_id: str | None
    time: float
    by_gateway: bool = False  # `tenant` is from the gateway's header, and the body names none
    tenant: str | None = None


@dataclass(slots=True)
class _TokenizedPrompts:
    """A request's tokenized prompts. One too long to tokenize is empty, with `too_long` set."""

    prompts: list[list[int]] = field(default_factory=lambda: [[]])
    too_long: TooLong | None = None
    expected: ReplyFormat | None = None


class Generator:
    """Validates and tokenizes an HTTP request, and submits it to the replica set."""

    def __init__(self, replica_set: ReplicaSet, prompts: Prompts) -> None:
        self._replica_set = replica_set
        self._info = replica_set.infos[0]
        self._prompts = prompts

    async def start(
        self, arrival: Arrival, params: Completion | Chat, format_param: str = "response_format"
    ) -> tuple[list[RequestStream], ReaderOptions]:
        """Admits a request for each choice. The caller must see that they are released."""
        _check_combinations(params)
        if arrival.by_gateway:
            check_priority(params.priority)
        chat = isinstance(params, Chat)
        tools = read_toolset(params, self._info.simulated) if isinstance(params, Chat) else None
        content = read_format(params, format_param)
        tokenized = await self._read_prompts(params, tools)
        markers = self._prompts.chats.markers(tokenized.expected)
        grammar = await reply_grammar(content, tools, tokenized.expected, markers)
        sampling = self._sampling(params, grammar, tokenized.prompts)
        detokenizing = Detokenizing(
            continues_prompt=not isinstance(params, Chat) or params.continue_final_message,
            skip_special_tokens=params.skip_special_tokens,
            include_stop=params.include_stop_str_in_output,
            kept_tokens=frozenset(markers.values()),
            reasoning=tokenized.expected.reasoning_markers if tokenized.expected else None,
        )
        changed = asyncio.Event()
        streams = []
        for index, prompt in enumerate(p for p in tokenized.prompts for _ in range(params.n)):
            seed = _seed(params, index % params.n) if index else sampling.seed
            new = NewRequest(
                request_id=f"{arrival.reply_id}-{index}" if index else arrival.reply_id,
                prompt=prompt,
                max_tokens=self._max_tokens(params, len(prompt)),
                sampling=replace(sampling, seed=seed) if index else sampling,
                ignore_eos=params.ignore_eos,
                client_id=arrival.client_id,
                user=arrival.tenant if arrival.by_gateway else recorded_user(params.user),
                priority=params.priority,
                open_ended=chat and not (params.max_tokens or params.max_completion_tokens),
                arrived_at=arrival.time,
                stop_after=params.stop_after,
                stop=params.stop_strings,
                detokenizing=detokenizing,
            )
            streams.append(RequestStream(new, changed, params.stream))
        self._admit(streams, tokenized.too_long)
        return streams, self._reader_options(params, tokenized.expected, tools)

    async def _read_prompts(
        self, params: Completion | Chat, tools: Toolset | None
    ) -> _TokenizedPrompts:
        prompts, tokenized = self._prompts, _TokenizedPrompts()
        try:
            if isinstance(params, Chat):
                text = await prompts.render_chat(params)
                tokenized.prompts = [await prompts.of_text(text, params.add_special_tokens)]
                tokenized.expected = prompts.chats.expected(params, text, tools)
            else:
                tokenized.prompts = await prompts.of_completion(
                    params, self._replica_set.longest_request
                )
        except TooLong as error:
            return _TokenizedPrompts(too_long=error)
        if not all(tokenized.prompts):
            raise invalid("prompt", "must not be empty")
        return tokenized

    def _max_tokens(self, params: Generation, prompt_tokens: int) -> int:
        if len(given := {params.max_tokens, params.max_completion_tokens} - {None}) > 1:
            raise BadInput("max_tokens and max_completion_tokens differ; give one of them")
        most = given.pop() if given else None
        if most is None:
            most = max(1, self._replica_set.longest_request - prompt_tokens)
            if isinstance(params, Completion):
                most = min(most, COMPLETION_TOKENS)
            elif self._info.simulated:
                most = min(most, SIMULATED_CHAT_TOKENS)
            most = max(most, params.min_tokens, params.stop_after or 0)
        if params.min_tokens > min(most, params.stop_after or most):
            name = "max_tokens" if params.min_tokens > most else "stop_after"
            raise BadInput(f"min_tokens {params.min_tokens} is more than {name}")
        return most

    def _sampling(
        self, params: Completion | Chat, grammar: Grammar | None, prompts: Sequence[list[int]]
    ) -> Sampling:
        """The first choice's sampling parameters. The other choices differ only in their seed."""
        stop_tokens = frozenset(self._prompts.checked(params.stop_token_ids, "stop_token_ids"))
        return Sampling(
            temperature=params.temperature,
            top_p=params.top_p,
            # So small a top_p keeps the likeliest token alone.
            top_k=1 if params.top_p * self._info.vocab_size < 1 else max(0, params.top_k),
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=self._logit_bias(params.logit_bias) if params.logit_bias else (),
            seed=_seed(params, 0),
            stop_tokens=stop_tokens if params.ignore_eos else stop_tokens | self._info.eos_tokens,
            min_tokens=params.min_tokens,
            grammar=grammar,
            logprobs=params.top_count,
            prompt_logprobs=_prompt_top_count(params, prompts),
        )

    def _logit_bias(self, given: dict[str, float]) -> tuple[tuple[int, float], ...]:
        for key in given:
            if not re.fullmatch("[0-9]{1,10}", key):
                raise invalid("logit_bias", f"its keys are token ids, and {key!r:.40} is none")
        biases = {int(key): bias for key, bias in given.items()}
        self._prompts.checked(list(biases), "logit_bias")
        return tuple(biases.items())

    def _reader_options(
        self, params: Completion | Chat, expected: ReplyFormat | None, tools: Toolset | None
    ) -> ReaderOptions:
        tokenizer, count = self._prompts.tokenizer, params.top_count
        as_ids = params.return_tokens_as_token_ids
        return ReaderOptions(
            tokenizer=tokenizer,
            token_ids=params.return_token_ids,
            logprobs=None if count is None else LogprobWriter(tokenizer, count, as_ids),
            expected=expected,
            include_reasoning=not isinstance(params, Chat) or params.include_reasoning,
            named_call=tools is not None and tools.named,
        )

    def _admit(self, streams: Sequence[RequestStream], too_long: TooLong | None) -> None:
        for stream in streams:
            too_long = too_long or self._length_refusal(stream.request)
        if too_long:
            self._replica_set.refuse(streams, str(too_long))
            raise too_long
        try:
            self._replica_set.admit(streams)
        except QueueFull as error:
            raise ApiError(429, str(error)) from None

    def _length_refusal(self, new: NewRequest) -> TooLong | None:
        prompt, context = len(new.prompt), self._replica_set.max_model_len
        total, fits = prompt + new.max_tokens, self._replica_set.longest_request
        if total <= fits:
            return None
        room, limit = context, f"the model's context is {context} tokens"
        if total <= context:
            blocks = min(info.blocks for info in self._replica_set.infos)
            pool = f"{blocks} blocks of {self._info.layout.page_tokens}"
            room, limit = fits, f"the KV pool's capacity ({pool}) is {fits} tokens for one request"
        if prompt >= room:
            return TooLong(f"the prompt has {prompt} tokens, but {limit}, output included")
        return TooLong(
            f"{prompt} prompt tokens and max_tokens {new.max_tokens} make {total}, but {limit}"
        )


def _check_combinations(params: Completion | Chat) -> None:
    scores_prompt = params.echo and isinstance(params, Completion)
    if 0 in (params.max_tokens, params.max_completion_tokens) and not scores_prompt:
        raise invalid("max_tokens", "expected int >= 1; only a completion with echo may have 0")
    if params.prompt_logprobs is not None and params.stream:
        raise invalid("prompt_logprobs", "cannot be streamed; a completion can echo with logprobs")
    if isinstance(params, Completion):
        if params.logprobs is True:
            raise invalid("logprobs", "in a completion this is a count, such as 0 or 5")
    elif params.top_logprobs and not params.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")


def _seed(params: Generation, choice: int) -> int:
    return random.getrandbits(63) if params.seed is None else (params.seed + choice) % 2**63


def _prompt_top_count(params: Completion | Chat, prompts: Sequence[list[int]]) -> int | None:
    counts = {"prompt_logprobs": params.prompt_logprobs}
    if params.echo and isinstance(params, Completion):
        counts["logprobs"] = params.top_count
    if not (asked := [(count, name) for name, count in counts.items() if count is not None]):
        return None
    count, name = max(asked)
    if (total := sum(map(len, prompts)) * params.n * (count + 1)) > MAX_PROMPT_LOGPROBS:
        cause = f"the prompts would have {total} logprobs, but the limit is {MAX_PROMPT_LOGPROBS}"
        raise invalid(name, cause)
    return count
