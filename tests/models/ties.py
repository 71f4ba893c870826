"""transformers' logprobs for a mixture of experts, with near ties between experts going our way.

Rounding may swap two experts whose scores are all but equal, in transformers' own bf16 too. That
changes a token's logprobs by far more than rounding does, and through attention those after it.
"""

from contextlib import contextmanager

from tests.models.comparing import their_logprobs

NEAR_TIE = 0.03  # between two router logits, whose deviation is 1


def _scores_for_the_choice(router, hidden, bias=None):
    """With their slopes against the logits. LFM2 hands its router the bias."""
    logits = hidden @ router.weight.T
    if getattr(router, "bias", None) is not None:
        logits = logits + router.bias
    bias = getattr(router, "e_score_correction_bias", bias)
    if bias is None:
        return logits, logits.new_ones(logits.shape)
    return logits.sigmoid() + bias, logits.sigmoid() * (1 - logits.sigmoid())


def logprobs_with_our_ties(model, token_ids, errors_from):
    """`errors_from(logprobs)` is our mean error at each position. Dense models have no ties."""
    with our_ties(model, token_ids, errors_from) as logprobs:
        return logprobs


@contextmanager
def our_ties(model, token_ids, errors_from):
    """Gives those logprobs. Within it, `model` goes on breaking these tokens' ties our way."""
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    routers = [getattr(each, "proj", each) for each in routers]  # Gemma 4's norms its input first
    config = model.config.get_text_config()
    top_k = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", 0)
    swapped = set()  # of (position, the router's index)
    ties = set()

    def swap_ties(router, arguments):
        index = routers.index(router)
        hidden = arguments[0].reshape(-1, router.weight.shape[1]).clone()
        scores, slopes = _scores_for_the_choice(router, hidden, *arguments[1:])
        scores, experts = scores.sort(descending=True)
        last = top_k - 1
        margins, pairs = scores[:, last] - scores[:, last + 1], experts[:, last : last + 2]
        is_tied = margins < NEAR_TIE * slopes.gather(1, pairs).mean(1)
        for position in is_tied.nonzero().flatten().tolist():
            margin, pair = margins[position], pairs[position]
            ties.add((position, index))
            if (position, index) in swapped:
                taken, left = router.weight[pair] * slopes[position, pair, None]
                # The least change of the router's input, and of nothing else, that swaps them.
                hidden[position] += (left - taken) * 1.1 * margin / (left - taken).square().sum()
        return (hidden, *arguments[1:])

    hooks = [router.register_forward_pre_hook(swap_ties) for router in routers]
    try:
        best = their_logprobs(model, token_ids)
        best_errors = errors_from(best) if routers else None
        tried = {(len(token_ids) - 1, index) for index in range(len(routers))}  # never scored
        while ties - tried:
            tie = min(ties - tried)
            tried.add(tie)
            swapped.add(tie)
            other = their_logprobs(model, token_ids)
            other_errors = errors_from(other)
            if other_errors[tie[0]] < best_errors[tie[0]]:
                best, best_errors = other, other_errors
            else:
                swapped.remove(tie)
        yield best
    finally:
        for hook in hooks:
            hook.remove()
