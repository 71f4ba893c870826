"""Writes what a generation produces as a message, whole or as events."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import msgspec

from ebbtide.chat.events import (
    Content,
    Reasoning,
    ReplyEvent,
    ToolCallAbandoned,
    ToolCallArguments,
    ToolCallStart,
)
from ebbtide.outputs import ToolCall
from ebbtide.request import Finished
from ebbtide.server.anthropic import replies
from ebbtide.server.anthropic.replies import Block, TextBlock, ThinkingBlock, ToolUseBlock, event
from ebbtide.server.framing import event_parts
from ebbtide.server.generating import ReplyWriter, take_only_choice
from ebbtide.server.json_pieces import lazy_text
from ebbtide.serving.generation import Generation
from ebbtide.serving.output_processor import ChoiceDelta, RequestState

_SMALL_CHUNK_TOKENS = 256
_SIGNATURE = "ZWJidGlkZQ=="  # clients drop thinking that has none; it is never checked


class MessageWriter(ReplyWriter):
    def __init__(
        self, name: str, generation: Generation, is_streamed: bool, is_cut_to_context: bool
    ) -> None:
        self.generation, self.is_streamed = generation, is_streamed
        self._name = name
        self._is_cut_to_context = is_cut_to_context
        [self._state] = generation.states
        form = self._state.reply_form
        generation.front_bytes += form.num_bytes if form else 0
        self._has_call = self._has_abandoned_call = False
        self._index = -1  # of the stream's last block
        self._open: type[Block] | None = None

    def reply(self) -> replies.Message:
        """A call that the model did not finish is left out."""
        delta = self._take()
        assert delta.end is not None
        blocks: list[Block] = []
        kept = (each for each in delta.events if isinstance(each, Content | Reasoning | ToolCall))
        for kind, run in itertools.groupby(kept, type):
            if kind is ToolCall:
                blocks += map(_tool_use, cast(Iterable[ToolCall], run))
            elif text := "".join(each.text for each in cast(Iterable[Content | Reasoning], run)):
                lazy = lazy_text(text)
                blocks.append(
                    TextBlock(lazy) if kind is Content else ThinkingBlock(lazy, _SIGNATURE)
                )
        message = self._message(blocks, self._state.metrics.num_generation_tokens)
        message.stop_reason, message.stop_sequence = self._stop(delta.end)
        return message

    def chunks(self, state: RequestState) -> Iterator[bytes]:
        if not state.updated_choices:
            return
        delta = self._take()
        if delta.is_first:  # only now is it known how much was cached
            yield event("message_start", message=self._message([], 0))
        for each in delta.events:
            yield from self._events_of(each)
        if delta.end is not None:
            yield from self._close()
            reason, sequence = self._stop(delta.end)
            usage = self._usage(state.metrics.num_generation_tokens)
            stop = {"stop_reason": reason, "stop_sequence": sequence}
            yield event("message_delta", delta=stop, usage=usage)

    def small_chunks(self, state: RequestState) -> bytes | None:
        is_long = state.num_untaken_tokens > _SMALL_CHUNK_TOKENS
        return None if is_long else b"".join(self.chunks(state))

    def _take(self) -> ChoiceDelta:
        delta = take_only_choice(self.generation)
        for each in delta.events:
            self._has_call |= isinstance(each, ToolCall)
            self._has_abandoned_call |= isinstance(each, ToolCallAbandoned)
        return delta

    def _events_of(self, part: ReplyEvent) -> Iterator[bytes]:
        match part:
            case Content(text) if text:
                if self._open is not TextBlock:
                    yield from self._begin(TextBlock(""))
                yield from self._delta("text_delta", "text", text)
            case Reasoning(text) if text:
                if self._open is not ThinkingBlock:
                    yield from self._begin(ThinkingBlock("", ""))
                yield from self._delta("thinking_delta", "thinking", text)
            case ToolCallStart():
                yield from self._begin(ToolUseBlock(part.id, part.name, {}))
            case ToolCallArguments():
                yield from self._delta("input_json_delta", "partial_json", part.text)
            case ToolCall() | ToolCallAbandoned():
                yield from self._close()

    def _begin(self, block: Block) -> Iterator[bytes]:
        yield from self._close()
        self._index += 1
        self._open = type(block)
        yield event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, key: str, text: str) -> Iterable[bytes]:
        name, delta = "content_block_delta", {"type": kind, key: lazy_text(text)}
        return event_parts({"type": name, "index": self._index, "delta": delta}, name)

    def _close(self) -> Iterator[bytes]:
        if self._open is ThinkingBlock:
            yield from self._delta("signature_delta", "signature", _SIGNATURE)
        if self._open is not None:
            yield event("content_block_stop", index=self._index)
        self._open = None

    def _stop(self, end: Finished) -> tuple[str, str | None]:
        if end.reason == "length":
            is_full = self._is_cut_to_context and self._is_context_full()
            return "model_context_window_exceeded" if is_full else "max_tokens", None
        if isinstance(end.stop_reason, str):
            return "stop_sequence", end.stop_reason
        return "tool_use" if self._has_call and not self._has_abandoned_call else "end_turn", None

    def _is_context_full(self) -> bool:
        state = self._state
        length = len(state.request.prompt_token_ids) + state.metrics.num_generation_tokens
        return length >= self.generation.model.limits.max_model_len

    def _message(self, blocks: list[Block], num_output_tokens: int) -> replies.Message:
        answering = self._state.request.adapter or self.generation.model
        return replies.Message(self._name, answering.name, blocks, self._usage(num_output_tokens))

    def _usage(self, num_output_tokens: int) -> replies.MessageUsage:
        cached = self.generation.num_cached_tokens
        uncached = len(self._state.request.prompt_token_ids) - cached
        return replies.MessageUsage(uncached, cached, num_output_tokens)


def _tool_use(call: ToolCall) -> ToolUseBlock:
    """The arguments are JSON text already."""
    return ToolUseBlock(call.id, call.name, cast(dict[str, Any], msgspec.Raw(call.arguments)))
