"""Picks how a chat's replies are read: by the settings, the chat template and the checkpoint."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ebbtide.chat.channels.base import ChannelFormat, Channels
from ebbtide.chat.reasoning import layout_of, thinking_after, thinking_markers
from ebbtide.chat.reply_parser import Layout
from ebbtide.chat.response_templates.declared import Declared
from ebbtide.chat.response_templates.layout import Regions
from ebbtide.chat.tool_parsers.base import ToolParser
from ebbtide.chat.tool_parsers.offer import ToolOffer
from ebbtide.chat.tool_parsers.registry import choose_channels, choose_format
from ebbtide.config.text import TextSettings
from ebbtide.sampling_params import Thinking


@dataclass(frozen=True)
class ReplyFormat:
    """It has channels, or a declared template, or else at most markers for the thinking."""

    template: str
    has_reasoning: bool
    tool_parser: ToolParser | None
    markers: tuple[str, str] | None
    channels: ChannelFormat | None = None
    declared: Declared | None = None

    def after(self, prompt: str, continued: str, is_held: bool) -> tuple[Layout, Thinking | None]:
        """`continued` is the text that the reply goes on from. A grammar may hold its calls."""
        if self.channels is not None:
            channels = Channels.after(prompt, self.channels, self.has_reasoning, is_held)
            return channels, channels.thinking
        thinking = self.markers and thinking_after(prompt, continued, self.markers)
        if self.declared is None:
            return layout_of(self.markers, self.template), thinking
        if self.markers is not None:
            return Regions(self.declared.template, lead=thinking, is_held=is_held), thinking
        regions = Regions.after(prompt, self.declared.template)
        regions = replace(regions, has_reasoning=self.has_reasoning, is_held=is_held)
        return regions, regions.thinking


def choose_reply_format(
    settings: TextSettings,
    template: str,
    added_tokens: Collection[str],
    declared: Declared | None,
    offer: ToolOffer,
) -> ReplyFormat:
    """A setting that names a parser comes first, for its own part of the reply."""
    parser = settings.reasoning_parser
    tool_parser = choose_format(settings.tool_call_parser, template, added_tokens)
    markers = thinking_markers(parser, template)
    channels = choose_channels(parser, tool_parser, template)
    own = ReplyFormat(template, parser != "none", tool_parser, markers, channels)
    if channels is not None or declared is None:
        return own
    # A family's models share one declaration, even those whose chat template has no thinking.
    known = markers or thinking_markers(parser, "".join(declared.thinking_markers or ()))
    if declared.says_no_more_than(tool_parser, known):
        return replace(own, markers=known)
    calls = declared.format if settings.tool_call_parser == "auto" else None
    reads_calls = calls is not None and (calls.can_write or offer.choice != "required")
    if offer.callable_tools and not reads_calls:
        return replace(own, markers=(parser == "auto" and declared.thinking_markers) or markers)
    if parser == "auto" and declared.template.field("reasoning") is not None:
        markers = None
    return replace(own, tool_parser=calls or tool_parser, markers=markers, declared=declared)
