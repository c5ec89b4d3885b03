"""The workload state machines: `Injection` for inject cells, and `Arrivals` for all others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from recipes.load.datasets.rows import Message
from recipes.load.workloads.calls import Action, Call, Cancel, Role
from recipes.load.workloads.prompts import EarlierOutput, Filler, RequestSpec, Transcript


@dataclass(frozen=True, slots=True)
class Conversation:
    """Requests that one client sends, each after the reply to the one before and a pause.

    A turn has only what it adds. It is sent after all earlier turns and their replies.
    """

    turns: tuple[RequestSpec, ...]
    at_s: float | None = None  # None: as soon as a client is free


class _Conversations:
    def __init__(self, conversations: Sequence[Conversation], role: Role) -> None:
        self.calls: list[Call] = []
        self.warm: Sequence[RequestSpec] = ()
        self._conversations = conversations
        self._role = role
        self._begun = 0
        self._began_at: list[float] = []
        self._ended = 0
        self._total = sum(len(conversation.turns) for conversation in conversations)

    def progress(self) -> float:
        return self._ended / self._total

    def _begin_next(self, now: float) -> list[Call]:
        if self._begun == len(self._conversations):
            return []
        conversation = self._conversations[self._begun]
        due = now if conversation.at_s is None else conversation.at_s
        call = Call(self._begun, 0, conversation.turns[0], self._role, due, max(due, now))
        self._begun += 1
        self._began_at.append(due)
        self.calls.append(call)
        return [call]

    def _has_next_turn(self, call: Call) -> bool:
        return call.turn + 1 < len(self._conversations[call.conversation].turns)

    def _next_turn(self, call: Call, now: float) -> list[Call]:
        """The call that follows `call` in its conversation; none if `call` did not complete."""
        self._ended += 1
        if call.ending != "completed" or not self._has_next_turn(call):
            if call.spec.earlier:
                call.spec.earlier.forget()
            return []
        spec = _with_history(call, self._conversations[call.conversation].turns[call.turn + 1])
        due = max(now + spec.pause_s, self._began_at[call.conversation] + spec.not_before_s)
        self.calls.append(Call(call.conversation, call.turn + 1, spec, self._role, due, due))
        return self.calls[-1:]


def _with_history(call: Call, turn: RequestSpec) -> RequestSpec:
    """The turn, with the conversation up to the call's reply in front."""
    if turn.kept_tokens == 0:
        if call.spec.earlier:
            call.spec.earlier.forget()
        return turn
    transcript, text = call.spec.earlier or Transcript(), "".join(call.text)
    transcript.add(*call.spec.pieces, *call.spec.messages)
    if not turn.messages:
        filler = Filler((call.conversation, call.turn), call.output_tokens)
        transcript.add(EarlierOutput(call.tokens, text, filler))
    elif all(message.role != "assistant" for message in turn.messages):  # the file has no reply
        transcript.add(Message("assistant", text or " the" * call.output_tokens))
    before = call.spec.prompt_tokens
    length = None if before is None else before + call.output_tokens
    if length and turn.kept_tokens:
        length = min(length, turn.kept_tokens)
    return replace(turn, earlier=transcript, earlier_tokens=length)


class Arrivals(_Conversations):
    """Conversations in order, each at its time, with at most `clients` of them open."""

    def __init__(
        self,
        conversations: Sequence[Conversation],
        clients: int | None,
        warm: Sequence[RequestSpec] = (),
    ) -> None:
        super().__init__(conversations, "load")
        self.warm = warm
        self._clients = min(clients or len(conversations), len(conversations))

    def start(self) -> list[Action]:
        return [call for _ in range(self._clients) for call in self._begin_next(0.0)]

    def reached(self, call: Call, now: float) -> list[Action]:
        return []

    def ended(self, call: Call, now: float) -> list[Action]:
        return [*(self._next_turn(call, now) or self._begin_next(now))]


class Injection(_Conversations):
    """Once the background streams are decoding, prompts land on them one at a time."""

    def __init__(
        self,
        conversations: Sequence[Conversation],
        background: Sequence[RequestSpec],
        *,
        after_tokens: int,
        qps: float | None,
        background_finish: bool,
    ) -> None:
        super().__init__(conversations, "injected")
        self._background = [
            Call(place, 0, spec, "background", 0.0, 0.0, after_tokens)
            for place, spec in enumerate(background)
        ]
        self._awaited = set(self._background)  # the next injection waits for these
        self._spacing = 1 / qps if qps else 0.0
        self._finish = background_finish
        self._started: float | None = None

    def start(self) -> list[Action]:
        self.calls += self._background
        return [*self._background]

    def reached(self, call: Call, now: float) -> list[Action]:
        if call not in self._awaited:
            return []
        self._awaited.remove(call)
        if self._awaited:
            return []
        if self._started is None:
            self._started = now
        due = max(now, self._started + self._begun * self._spacing)
        if injected := self._begin_next(due):
            return self._await(injected[0])
        if self._finish:
            return []
        return [Cancel(stream) for stream in self._background if stream.ending is None]

    def ended(self, call: Call, now: float) -> list[Action]:
        if call.role == "injected" and (following := self._next_turn(call, now)):
            self._awaited.discard(call)
            return self._await(following[0])
        # A stream that ends short of its milestone must not hold up the rest.
        return self.reached(call, now)

    def _await(self, call: Call) -> list[Action]:
        call.milestone = 0 if self._has_next_turn(call) else 1
        self._awaited.add(call)
        return [call]
