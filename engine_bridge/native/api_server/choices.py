"""The reply of a completion or a chat: a list of choices, whole or in chunks."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from json.encoder import encode_basestring_ascii

from msgspec import UNSET, Raw

from engine_bridge.control.errors import ApiError
from engine_bridge.native.api_server.chunks import (
    DONE,
    ChatMessage,
    Choice,
    Chunk,
    PromptDetails,
    Usage,
    server_sent,
)
from engine_bridge.native.api_server.logprobs import LogprobWriter
from engine_bridge.native.api_server.readers import SLICE_TOKENS, ChoiceReader, Reader
from engine_bridge.native.api_server.schemas import Chat, Generation


def usage_of(readers: Sequence[Reader]) -> Usage:
    prompt = sum(len(reader.stream.request.prompt) for reader in readers)
    output = sum(reader.read for reader in readers)
    usage = Usage(prompt, output, prompt + output)
    if endings := [reader.stream.ending for reader in readers if reader.stream.ending]:
        usage.prompt_tokens_details = PromptDetails(sum(each.cached_tokens for each in endings))
    return usage


class ChoicesReply:
    """The `RouteReply` of /v1/completions and /v1/chat/completions."""

    def __init__(
        self, reply_id: str, model: str, params: Generation, readers: Sequence[ChoiceReader]
    ) -> None:
        # `params` is not kept, since no bound covers its prompts once they are tokens.
        self.reply_id = reply_id
        self.readers = readers
        self._chat = isinstance(params, Chat)
        self._last_usage = bool(params.stream_options.include_usage)
        self._running_usage = self._last_usage and params.stream_options.continuous_usage_stats
        chat_kind = "chat.completion.chunk" if params.stream else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        self._chunk = partial(Chunk, reply_id, kind, int(time.time()), model)
        self._reading = reading = readers[0].reading
        self._prompt_logprobs = None
        if (count := params.prompt_logprobs) is not None:
            as_ids = params.return_tokens_as_token_ids
            self._prompt_logprobs = LogprobWriter(reading.tokenizer, count, as_ids)
        only_text = not (
            reading.token_ids or reading.logprobs or reading.expected or self._running_usage
        )
        self._frames = [self._frame(r) for r in readers] if params.stream and only_text else None

    def opening(self) -> bytes:
        return b""

    def event(self, reader: ChoiceReader) -> bytes:
        starts = not reader.read
        if self._frames and not starts:
            text = reader.next_text()
            if not reader.finish_reason:
                head, tail = self._frames[reader.index]
                return head + encode_basestring_ascii(text).encode() + tail
            reader.add(text)
        else:
            reader.advance()
        chunk = self._chunk([reader.choice()], None if self._last_usage else UNSET)
        if starts and self._chat and self._reading.token_ids:
            chunk.prompt_token_ids = reader.stream.request.prompt
        if self._running_usage:
            chunk.usage = usage_of([reader])
        return server_sent(chunk)

    def closing(self, failure: ApiError | None) -> bytes:
        if failure:
            return server_sent(failure.body()) + DONE
        if self._last_usage:
            return server_sent(self._chunk([], usage_of(self.readers))) + DONE
        return DONE

    async def whole(self) -> Chunk:
        choices = [reader.choice() for reader in self.readers]
        body = self._chunk(choices, usage_of(self.readers))
        if self._chat and self._reading.token_ids:
            body.prompt_token_ids = self.readers[0].stream.request.prompt
        if writer := self._prompt_logprobs:
            if self._chat:
                body.prompt_logprobs = await _prompt_logprobs(writer, self.readers[0])
            else:
                for choice, reader in zip(choices, self.readers, strict=True):
                    choice.prompt_logprobs = await _prompt_logprobs(writer, reader)
        return body

    def _frame(self, reader: Reader) -> tuple[bytes, bytes]:
        """The bytes before and after the text of a plain token's event. Only the text varies."""
        choice = Choice(index=reader.index, finish_reason=None)
        if self._chat:
            choice.delta = ChatMessage(content="")
        else:
            choice.text = ""
        event = server_sent(self._chunk([choice], None if self._last_usage else UNSET))
        head, _, tail = event.rpartition(b'""')
        return head, tail


async def _prompt_logprobs(writer: LogprobWriter, reader: Reader) -> list[Raw | None]:
    stream = reader.stream
    entries: list[Raw | None] = [None]
    for token, found in zip(stream.request.prompt[1:], stream.prompt_logprobs, strict=True):
        entries.append(writer.ranked(token, found))
        if len(entries) % SLICE_TOKENS == 0:
            await asyncio.sleep(0)
    return entries
