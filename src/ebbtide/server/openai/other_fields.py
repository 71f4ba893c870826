"""What becomes of a request's fields that the server does not implement.

One of OpenAI's or vLLM's that could change the answer is refused by name, unless its value asks
for nothing. One that could not is dropped. An unknown one is ignored, as vLLM ignores it, with a
warning in the log.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ebbtide.server.notices import warn_of_unknown_field
from ebbtide.types.checks import shown
from ebbtide.types.coercion import as_bool
from ebbtide.types.errors import InvalidRequestError

_CHAT_ONLY = "only chat requests take it"
_OLD_FUNCTIONS = "tools and tool_choice have replaced it"
_TEXT_ONLY = "models give only text, and take only text and images"
_ABSENT = "Ebbtide does not have this feature"

# The reason, then the values that ask for nothing. An empty list or object never asks for anything.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "tools": (_CHAT_ONLY,),
    "tool_choice": (_CHAT_ONLY, "none", "auto"),
    "functions": (_OLD_FUNCTIONS,),
    "function_call": (_OLD_FUNCTIONS, "none", "auto"),
    "web_search_options": (_ABSENT,),
    "modalities": (_TEXT_ONLY, ["text"]),
    "audio": (_TEXT_ONLY,),
    "prompt_embeds": (_TEXT_ONLY,),
    "suffix": ("only completion requests take it", ""),
    "truncation_side": ("truncation keeps the end of the prompt", "left"),
    "early_stopping": (_ABSENT, False),
    "moderation": (_ABSENT,),
    "logits_processors": (_ABSENT,),
    "logprob_token_ids": (_ABSENT,),
    "repetition_detection": (_ABSENT,),
    "watermarking": (_ABSENT, False),
    "return_prompt_text": (_ABSENT, False),
    "return_token_offsets": (_ABSENT, False),
    "return_weight_versions": (_ABSENT, False),
    "kv_transfer_params": (_ABSENT,),
    "ec_transfer_params": (_ABSENT,),
}
# For these an empty object is a request too: a default search.
_EMPTY_ASKS = ("web_search_options",)

_WITHOUT_EFFECT = frozenset(
    {
        *("user", "safety_identifier", "session_id", "metadata", "store", "service_tier"),
        *("prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("parallel_tool_calls", "include_reasoning", "guided_decoding_backend", "response_format"),
        *("mm_processor_kwargs", "media_io_kwargs", "mm_payload", "return_mm_kwargs"),
        *("routed_experts_prompt_start", "vllm_xargs"),  # only vLLM's plug-ins read the second
        # Hints, which a model or a route with no such levels is free to pass over.
        *("verbosity", "reasoning_effort", "thinking_token_budget"),
    }
)


def check_other_fields(fields: Mapping[str, Any], known: Collection[str]) -> None:
    """`fields` holds no None. Raises InvalidRequestError for the first that is refused."""
    for name, value in fields.items():
        if name in known or name in _WITHOUT_EFFECT:
            continue
        if name not in _REFUSED:
            warn_of_unknown_field(name, known)
            continue
        reason, *neutral = _REFUSED[name]
        is_empty = value in ([], {}) and name not in _EMPTY_ASKS
        if not is_empty and value not in neutral and as_bool(value) not in neutral:
            raise InvalidRequestError(
                f"{name} is {shown(value)}, but {reason}. Leave it out.", name
            )
