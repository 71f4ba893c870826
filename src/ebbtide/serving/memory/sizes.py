"""What the parts of a request take, in bytes. The budget's measurement catches what these miss."""

import sys
from collections.abc import Hashable

from ebbtide.request import EngineRequest, ModelLimits
from ebbtide.types.sizes import KIB, MIB

TRIAL_PROCESS_BYTES = 16 * MIB

_FRONT_PER_PROMPT = 2 * KIB
_ENGINE_PER_PROMPT = 2 * KIB
PER_CHOICE = 1 * KIB  # its sequence in the engine, and its tapes here
_ENGINE_PER_PROMPT_TOKEN = 14  # the id and its share of a block's hash; and twice on its way there
_PER_OUTPUT_TOKEN = 8  # a preempted sequence keeps its own output
_PER_IMAGE, _PER_TILE = 2 * KIB, 256
_MATCHER_BYTES = 8 * KIB  # a running choice's place in its grammar
_MATCHER_PER_TOKEN = 512
_LEAST_GRAMMAR_BYTES = 128 * KIB
_LLGUIDANCE_BYTES = 4 * MIB
_LLGUIDANCE_PER_ID = 320  # its trees of the tokens' bytes, while they are built


def front_bytes(request: EngineRequest, prompt_text: str | None) -> int:
    """Without `list_bytes`, which the prompts of one call share."""
    size = _FRONT_PER_PROMPT + request.prompt_token_ids.nbytes + sys.getsizeof(prompt_text)
    return size + image_bytes(request)


def image_bytes(request: EngineRequest) -> int:
    """Their files. The engine charges for what it decodes."""
    images = request.images
    return sum(_PER_IMAGE + len(each.file.data) + _PER_TILE * len(each.tiles) for each in images)


def engine_bytes(request: EngineRequest, limits: ModelLimits, lists: int) -> int:
    """What comes to exist once the request is sent. `lists` is its `list_bytes`."""
    choices = max(request.params.n, request.beam.width if request.beam else 1)
    size = _ENGINE_PER_PROMPT + len(request.prompt_token_ids) * _ENGINE_PER_PROMPT_TOKEN
    size += choices * PER_CHOICE
    size += 3 * image_bytes(request)  # as they came, and twice on their way
    size += 3 * lists  # on their way, as they came, and as the sampler takes them
    if request.grammar is not None:
        size += 3 * sys.getsizeof(request.grammar.lark)
        size += min(choices, limits.max_num_seqs) * _MATCHER_BYTES
    return size


def output_token_bytes(request: EngineRequest) -> int:
    """What the engine holds for each token of a choice that is open."""
    return _PER_OUTPUT_TOKEN + (0 if request.grammar is None else _MATCHER_PER_TOKEN)


def shared_bytes(request: EngineRequest, model: str, limits: ModelLimits) -> dict[Hashable, int]:
    """What the engine holds only once for all the requests that name it by one key."""
    if (grammar := request.grammar) is None:
        return {}
    # For any grammar, with the masks of two steps.
    per_id = _LLGUIDANCE_PER_ID + limits.max_num_seqs // 4
    return {
        (model, grammar.lark): _LEAST_GRAMMAR_BYTES + 2 * grammar.compiled_bytes,
        (model, None): _LLGUIDANCE_BYTES + limits.vocab_size * per_id,
    }


def list_bytes(request: EngineRequest) -> int:
    """The sampling fields that can be long: biases, allowed ids, bad words, stops and the salt."""
    params, words = request.params, request.bad_word_token_ids
    num_ids = len(params.allowed_token_ids or ()) + len(params.stop_token_ids or ())
    num_ids += sum(map(len, words))
    strings = sum(map(sys.getsizeof, (*params.stop_strings, request.cache_salt)))
    # The detokeniser has the stop strings again, as bytes.
    return 112 * len(params.logit_bias or ()) + 48 * num_ids + 128 * len(words) + 2 * strings
