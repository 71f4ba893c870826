"""The progress bars of `LLM`'s calls."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from ebbtide.outputs import RequestOutput

# False, True, or something to call in place of `tqdm.tqdm`.
Progress: TypeAlias = bool | Callable[..., Any]


def progress_bar(total: int, use_tqdm: Progress) -> Any:
    from tqdm import tqdm

    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    return make_bar(total=total, desc="Prompts done", unit="prompt", dynamic_ncols=True)


def with_progress(
    outputs: Iterable[RequestOutput], total: int, use_tqdm: Progress
) -> Iterator[RequestOutput]:
    start = time.monotonic()
    tokens_in = tokens_out = 0
    with progress_bar(total, use_tqdm) as bar:
        for output in outputs:
            tokens_in += len(output.prompt_token_ids)
            tokens_out += sum(len(choice.token_ids) for choice in output.outputs)
            seconds = time.monotonic() - start
            bar.set_postfix_str(
                f"tokens/s: {tokens_in / seconds:,.0f} in, {tokens_out / seconds:,.0f} out",
                refresh=False,
            )
            bar.update()
            yield output
