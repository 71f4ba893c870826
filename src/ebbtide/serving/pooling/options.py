"""What a caller asks of a pooling model beside its inputs. Every protocol translates into these."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ebbtide.pooling_params import PoolingParams


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingOptions:
    """Unchecked."""

    params: PoolingParams = field(default_factory=PoolingParams)
    truncate_prompt_tokens: int | None = None  # -1 is the model's longest input
    truncation_side: str | None = None  # that is cut off; by default "right"
    add_special_tokens: bool | None = None  # by default to text, but not to a template's or to ids
    prompt_name: str | None = None  # one of the checkpoint's prompts, or a kind of input
    priority: int = 0
    max_characters: float = math.inf  # of all the text, with prompts and templates put in
    # Whether ids must show that they are this model's, where clients send another vocabulary's.
    distrusts_token_ids: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class PairOptions:
    """Unchecked. For the scores of queries and documents."""

    max_tokens_per_query: int | None = None  # 0 is no limit, as in vLLM
    max_tokens_per_doc: int | None = None
    # These are for a model that joins a pair by a template.
    instruction: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
