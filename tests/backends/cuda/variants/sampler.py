from ebbtide.backends.cuda.kernels import draws, logits, patches
from tests.backends.cuda.variants import FP32, INT32, zeros

VOCABULARY = 128_256


def compile_sampler():
    head, copy = zeros(FP32, 2, VOCABULARY), zeros(FP32, 2, logits.padded_size(VOCABULARY))
    words = zeros(INT32, 2, 16)
    logits.copy_logits(head, None, copy, words, words, None)
    logits.copy_logits(head, 30.0, copy, words, words, None)
    logits.edit_logits(copy, words, words)
    logits.penalise(copy, words, words, words)
    draws.draw_tokens(copy, VOCABULARY, words, words)
    draws.report_logprobs(head, 30.0, copy, words, words, 5)


def compile_patches():
    words = zeros(INT32, 2, 3)
    patches.fill_pending(words, words)
    patches.patch_table(words, words, words)
