"""Reads the engine's packed logprobs."""

from typing import NamedTuple

import numpy as np

from ebbtide.request import PROMPT, score_dtype


class TokenScore(NamedTuple):
    logprob: float
    rank: int
    top_token_ids: list
    top_logprobs: list


def read_scores(scores, params):
    num_top = params.prompt_logprobs if scores.choice == PROMPT else params.logprobs
    records = np.frombuffer(scores.records, score_dtype(num_top))
    columns = (records[name].tolist() for name in TokenScore._fields)
    return [TokenScore(*row) for row in zip(*columns, strict=True)]
