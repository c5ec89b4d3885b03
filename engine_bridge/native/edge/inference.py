"""The inference routes: completions, chat, models, tokenize and detokenize."""

import asyncio
import random
import secrets
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from engine_bridge.control.access import Level
from engine_bridge.control.app import Endpoint
from engine_bridge.control.bodies import MAX_CLIENT_ID, read_client_id
from engine_bridge.control.errors import ApiError, json_response
from engine_bridge.native.edge.intake import Intake
from engine_bridge.native.edge.prompts import Prompts, TooLong
from engine_bridge.native.edge.replies import GenerationResponse
from engine_bridge.native.edge.schemas import (
    Chat,
    Completion,
    Detokenize,
    Generation,
    Tokenize,
    Unsupported,
)
from engine_bridge.native.edge.service import Service
from engine_bridge.native.replicas.fleet import QueueFull
from engine_bridge.native.replicas.stream import RequestStream
from engine_bridge.native.text.tokenizer import Tokenizer
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.events import recorded_user
from engine_bridge.step.request import Detokenizing, NewRequest, Sampling

COMPLETION_TOKENS = 16  # OpenAI's default
SIMULATED_CHAT_TOKENS = 256  # a simulated model never stops by itself
TOKENIZED_CHARACTERS = 2**20  # /tokenize also counts texts that are far beyond the context


class Inference:
    def __init__(self, service: Service, tokenizer: Tokenizer) -> None:
        self._service = service
        self._fleet = service.fleet
        self._info = service.fleet.infos[0]
        self._intake = Intake(service.server)
        self._prompts = Prompts(tokenizer, self._info.vocab_size, self._fleet.max_model_len)

    def endpoints(self) -> list[Endpoint]:
        return [
            ("POST", "/v1/completions", Level.INFERENCE, self.completions),
            ("POST", "/v1/chat/completions", Level.INFERENCE, self.chat),
            ("GET", "/v1/models", Level.INFERENCE, self.models),
            ("GET", "/v1/models/{model:path}", Level.INFERENCE, self.models),
            ("POST", "/tokenize", Level.INFERENCE, self.tokenize),
            ("POST", "/detokenize", Level.INFERENCE, self.detokenize),
        ]

    async def completions(self, request: Request) -> Response:
        async with self._intake.reading(request, Completion) as params:
            return await self._generate(request, params)

    async def chat(self, request: Request) -> Response:
        async with self._intake.reading(request, Chat) as params:
            return await self._generate(request, params)

    async def models(self, request: Request) -> Response:
        card = {
            "id": self._info.model,
            "object": "model",
            "created": int(self._service.started_unix),
            "owned_by": "stepdeck",
            "max_model_len": self._fleet.max_model_len,
        }
        if "model" not in request.path_params:
            return json_response({"object": "list", "data": [card]})
        self._check_model(request.path_params["model"])
        return json_response(card)

    async def tokenize(self, request: Request) -> Response:
        async with self._intake.reading(request, Tokenize) as params:
            self._check_model(params.model)
            if (params.prompt is None) == (params.messages is None):
                raise BadInput("give either prompt or messages")
            if params.prompt is None:
                text, special = await self._prompts.render_chat(params), params.add_special_tokens
            else:
                text, special = params.prompt, params.add_special_tokens is not False
            tokens = await self._prompts.encode(text, bool(special), TOKENIZED_CHARACTERS)
        limit = self._fleet.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def detokenize(self, request: Request) -> Response:
        async with self._intake.reading(request, Detokenize) as params:
            self._check_model(params.model)
            return json_response({"prompt": self._prompts.text_of(params.tokens)})

    def _check_model(self, name: str) -> None:
        served = self._info.model
        if name not in ("", served, served.rstrip("/").rpartition("/")[2]):
            message = f"this engine serves {served!r}, not {name!r:.80}; model may be left out"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _generate(self, request: Request, params: Completion | Chat) -> Response:
        arrived_at = self._service.clock()
        self._check_model(params.model)
        client_id = read_client_id(request.headers)
        if client_id and len(client_id) > MAX_CLIENT_ID:
            raise BadInput(f"X-Request-Id is longer than the limit of {MAX_CLIENT_ID} characters")
        if params.best_of not in (None, 1, params.n):
            raise Unsupported("best_of", "is not supported by this engine unless it equals n")
        reply_id = f"{'chatcmpl' if isinstance(params, Chat) else 'cmpl'}-{secrets.token_hex(8)}"
        prompts, too_long = await self._read_prompts(params)
        changed = asyncio.Event()
        streams = []
        for index, prompt in enumerate(each for each in prompts for _ in range(params.n)):
            new = NewRequest(
                request_id=f"{reply_id}-{index}" if index else reply_id,
                prompt=prompt,
                max_tokens=self._max_tokens(params, len(prompt)),
                sampling=self._sampling(params, index % params.n),
                ignore_eos=params.ignore_eos,
                client_id=client_id,
                user=recorded_user(params.user),
                priority=params.priority,
                open_ended=isinstance(params, Chat)
                and not (params.max_tokens or params.max_completion_tokens),
                arrived_at=arrived_at,
                stop_after=params.stop_after,
                stop=params.stop_strings,
                detokenizing=Detokenizing(
                    continues_prompt=isinstance(params, Completion),
                    skip_special_tokens=params.skip_special_tokens,
                    include_stop=params.include_stop_str_in_output,
                ),
            )
            streams.append(RequestStream(new, changed, params.stream))
        self._admit(streams, too_long)
        tokenizer = self._prompts.tokenizer
        return GenerationResponse(
            reply_id, self._info.model, params, streams, tokenizer, self._fleet.release
        )

    async def _read_prompts(
        self, params: Completion | Chat
    ) -> tuple[list[list[int]], TooLong | None]:
        """A prompt too long even to tokenize comes back empty, with the error that refuses it."""
        try:
            if isinstance(params, Chat):
                text = await self._prompts.render_chat(params)
                prompts = [await self._prompts.of_text(text, params.add_special_tokens)]
            else:
                prompts = await self._prompts.of_completion(params, self._fleet.longest_request)
        except TooLong as error:
            return [[]], error
        if not all(prompts):
            raise ApiError(400, "prompt: must not be empty", param="prompt")
        return prompts, None

    def _max_tokens(self, params: Generation, prompt_tokens: int) -> int:
        if len(given := {params.max_tokens, params.max_completion_tokens} - {None}) > 1:
            raise BadInput("max_tokens and max_completion_tokens differ; give one of them")
        most = given.pop() if given else None
        if most is None:
            most = max(1, self._fleet.longest_request - prompt_tokens)
            if isinstance(params, Completion):
                most = min(most, COMPLETION_TOKENS)
            elif self._info.simulated:
                most = min(most, SIMULATED_CHAT_TOKENS)
            most = max(most, params.min_tokens, params.stop_after or 0)
        if params.min_tokens > min(most, params.stop_after or most):
            name = "max_tokens" if params.min_tokens > most else "stop_after"
            raise BadInput(f"min_tokens {params.min_tokens} is more than {name}")
        return most

    def _sampling(self, params: Generation, draw: int) -> Sampling:
        stop_tokens = frozenset(self._prompts.checked(params.stop_token_ids, "stop_token_ids"))
        return Sampling(
            temperature=params.temperature,
            top_p=params.top_p,
            # So small a top_p keeps the likeliest token alone.
            top_k=1 if params.top_p * self._info.vocab_size < 1 else max(0, params.top_k),
            repetition_penalty=params.repetition_penalty,
            seed=random.getrandbits(63) if params.seed is None else (params.seed + draw) % 2**63,
            stop_tokens=stop_tokens if params.ignore_eos else stop_tokens | self._info.eos_tokens,
            min_tokens=params.min_tokens,
        )

    def _admit(self, streams: Sequence[RequestStream], too_long: TooLong | None) -> None:
        for stream in streams:
            too_long = too_long or self._length_refusal(stream.request)
        if too_long:
            self._fleet.refuse(streams, str(too_long))
            raise too_long
        try:
            self._fleet.admit(streams)
        except QueueFull as error:
            raise ApiError(429, str(error)) from None

    def _length_refusal(self, new: NewRequest) -> TooLong | None:
        prompt, context = len(new.prompt), self._fleet.max_model_len
        total, fits = prompt + new.max_tokens, self._fleet.longest_request
        if total <= fits:
            return None
        room, limit = context, f"the model's context is {context} tokens"
        if total <= context:
            blocks = min(info.blocks for info in self._fleet.infos)
            pool = f"{blocks} blocks of {self._info.layout.page_tokens}"
            room, limit = fits, f"the KV pool's capacity ({pool}) is {fits} tokens for one request"
        if prompt >= room:
            return TooLong(f"the prompt has {prompt} tokens, but {limit}, output included")
        return TooLong(
            f"{prompt} prompt tokens and max_tokens {new.max_tokens} make {total}, but {limit}"
        )
