"""`ebbtide generate`: continues one prompt, and prints the text as it comes."""

import argparse
import sys

from ebbtide.cli import replies
from ebbtide.config.parsing.arguments import add_engine_arguments, given_flags, read_engine_settings
from ebbtide.types.errors import SettingsError

DEFAULT_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replies.add_sampling_arguments(parser, default_length=str(DEFAULT_MAX_TOKENS))
    add_engine_arguments(parser)
    parser.add_argument(
        "text", nargs="?", metavar="PROMPT", help="the text to continue (default: standard input)"
    )
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="the same, as a flag")


def run(args: argparse.Namespace) -> int:
    if "model" in given_flags(args) and args.text is None:
        args.models, args.text = None, args.models  # the one positional argument is the prompt
    settings = read_engine_settings(args)
    settings.notice_no_profile()
    fields = replies.read_sampling_flags(args, settings)
    prompt = _read_prompt(args)

    from ebbtide.llm.offline import LLM  # here, so that --help and a wrong flag answer at once

    with LLM.from_settings(settings) as llm:
        params = llm.get_default_sampling_params(**fields)
        if params.max_tokens is None:
            params.max_tokens = max(DEFAULT_MAX_TOKENS, params.min_tokens)
        reply = replies.ReplyPrinter()
        reply.print(replies.deltas_of(llm.stream(prompt, params)))
    if reply.finish_reason == "length" and args.max_tokens is None:
        replies.remark("cut off at the length limit; see --max-tokens and --max-model-len")
    return 0


def _read_prompt(args: argparse.Namespace) -> str:
    if args.text is not None and args.prompt is not None:
        raise SettingsError("the prompt is given twice: as an argument and with --prompt")
    prompt: str | None = args.prompt if args.text is None else args.text
    if prompt is None and (sys.stdin is None or sys.stdin.isatty()):
        raise SettingsError('no prompt given. Try `ebbtide generate MODEL "Once upon a time"`')
    if prompt is None or prompt == "-":
        prompt = replies.read_piped_input()
    if not prompt:
        raise SettingsError("the prompt is empty. Give some text to continue")
    return prompt
