"""The inference routes: completions, chat, responses, models, tokenize and detokenize."""

import secrets

from starlette.requests import Request
from starlette.responses import Response

from engine_bridge.control.access import Level
from engine_bridge.control.app import Endpoint
from engine_bridge.control.bodies import MAX_CLIENT_ID, read_client_id
from engine_bridge.control.errors import ApiError, json_response
from engine_bridge.control.tenants import read_tenant
from engine_bridge.native.api_server.choices import ChoicesReply
from engine_bridge.native.api_server.generation import Arrival, Generator
from engine_bridge.native.api_server.intake import Intake
from engine_bridge.native.api_server.messages import plain_message
from engine_bridge.native.api_server.prompts import Prompts, batch_of
from engine_bridge.native.api_server.readers import ChatReader, ChoiceReader, CompletionReader
from engine_bridge.native.api_server.replies import GenerationResponse
from engine_bridge.native.api_server.responses_input import as_chat
from engine_bridge.native.api_server.responses_output import ResponseReply, settings_of
from engine_bridge.native.api_server.schemas import (
    Chat,
    CommonParams,
    Completion,
    Detokenize,
    Generation,
    Responses,
    Tokenize,
)
from engine_bridge.native.api_server.service import Service
from engine_bridge.native.api_server.tools import read_functions
from engine_bridge.native.api_server.unsupported import NOT_STORED
from engine_bridge.native.text.tokenizer import Tokenizer
from engine_bridge.protocol.errors import BadInput

TOKENIZED_CHARACTERS = 2**20  # /tokenize also counts texts that are far beyond the context


class Inference:
    def __init__(self, service: Service, tokenizer: Tokenizer) -> None:
        self._service = service
        self._replica_set = replica_set = service.replica_set
        self._intake = Intake(service.server, replica_set.infos[0].simulated)
        self._prompts = Prompts(
            tokenizer, replica_set.infos[0].vocab_size, replica_set.max_model_len
        )
        self._generator = Generator(replica_set, self._prompts)

    def endpoints(self) -> list[Endpoint]:
        stored = "/v1/responses/{rest:path}"
        return [
            ("POST", "/v1/completions", Level.INFERENCE, self.completions),
            ("POST", "/v1/chat/completions", Level.INFERENCE, self.chat),
            ("POST", "/v1/responses", Level.INFERENCE, self.responses),
            *((verb, stored, Level.INFERENCE, self.stored) for verb in ("GET", "POST", "DELETE")),
            ("GET", "/v1/models", Level.INFERENCE, self.models),
            ("GET", "/v1/models/{model:path}", Level.INFERENCE, self.models),
            ("POST", "/tokenize", Level.INFERENCE, self.tokenize),
            ("POST", "/detokenize", Level.INFERENCE, self.detokenize),
        ]

    async def completions(self, request: Request) -> Response:
        async with self._intake.reading(request, Completion) as params:
            arrival = self._arrival(request, params, "cmpl-")
            streams, reading = await self._generator.start(arrival, params)
            readers: list[ChoiceReader] = []
            for index, stream in enumerate(streams):
                given = batch_of(params)[index // params.n] if params.echo else ""
                echo = given if isinstance(given, str) else stream.request.prompt
                readers.append(CompletionReader(index, stream, reading, echo))
            return self._respond(arrival, params, readers)

    async def chat(self, request: Request) -> Response:
        async with self._intake.reading(request, Chat) as params:
            arrival = self._arrival(request, params, "chatcmpl-")
            streams, reading = await self._generator.start(arrival, params)
            echoes = params.echo and params.messages[-1]["role"] == "assistant"
            echo = plain_message(params.messages[-1], "")["content"] if echoes else ""
            readers: list[ChoiceReader] = [
                ChatReader(index, stream, reading, echo) for index, stream in enumerate(streams)
            ]
            return self._respond(arrival, params, readers)

    async def responses(self, request: Request) -> Response:
        async with self._intake.reading(request, Responses) as params:
            arrival, settings = self._arrival(request, params, "resp_"), settings_of(params)
            if params.reasoning.context == "all_turns":
                self._prompts.chats.check_shows_past_reasoning()
            [stream], reading = await self._generator.start(arrival, as_chat(params), "text.format")
            reply = ResponseReply(self._service.model, settings, stream, reading)
            return GenerationResponse(reply, self._replica_set.release)

    async def stored(self, request: Request) -> Response:
        raise ApiError(404, f"{request.method} {request.url.path:.80} is {NOT_STORED}")

    async def models(self, request: Request) -> Response:
        card = {
            "id": self._service.model,
            "object": "model",
            "created": int(self._service.started_unix),
            "owned_by": "stepdeck",
            "max_model_len": self._replica_set.max_model_len,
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
                read_functions(params.tools)
                text, special = await self._prompts.render_chat(params), params.add_special_tokens
            elif params.tools or params.continue_final_message:
                raise BadInput("tools and continue_final_message apply only to messages")
            else:
                text, special = params.prompt, params.add_special_tokens is not False
            tokens = await self._prompts.encode(text, bool(special), TOKENIZED_CHARACTERS)
        limit = self._replica_set.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def detokenize(self, request: Request) -> Response:
        async with self._intake.reading(request, Detokenize) as params:
            self._check_model(params.model)
            return json_response({"prompt": self._prompts.text_of(params.tokens)})

    def _check_model(self, name: str) -> None:
        served = self._service.model
        if name not in ("", served, served.rstrip("/").rpartition("/")[2]):
            message = f"this engine serves {served!r}, not {name!r:.80}; model may be left out"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _arrival(self, request: Request, params: CommonParams, id_prefix: str) -> Arrival:
        now = self._service.clock()
        self._check_model(params.model)
        client_id = read_client_id(request.headers)
        if client_id and len(client_id) > MAX_CLIENT_ID:
            raise BadInput(f"X-Request-Id is longer than the limit of {MAX_CLIENT_ID} characters")
        request.scope["request_id"] = reply_id = id_prefix + secrets.token_hex(8)
        if header := self._service.server.tenant_header:
            return Arrival(reply_id, client_id, now, True, read_tenant(request.headers, header))
        return Arrival(reply_id, client_id, now)

    def _respond(
        self, arrival: Arrival, params: Generation, readers: list[ChoiceReader]
    ) -> Response:
        if params.n > 1:
            self._service.metrics.group([each.stream.request_id for each in readers], params.n)
        reply = ChoicesReply(arrival.reply_id, self._service.model, params, readers)
        return GenerationResponse(reply, self._replica_set.release)
