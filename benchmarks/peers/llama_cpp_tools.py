"""llama.cpp's quantiser, tokenizer, perplexity, logits and speed, by its C API.

Runs in its environment.

    llama_cpp_tools.py quantize SOURCE TARGET TYPE
    llama_cpp_tools.py tokenize FILE < texts.json
    llama_cpp_tools.py perplexity FILE WINDOW THREADS < text.json
    llama_cpp_tools.py logits FILE TARGET.npy THREADS < chunks_of_ids.json
    llama_cpp_tools.py speed FILE THREADS < cases.json

`tokenize`, `perplexity` and `speed` print JSON.
"""

import ctypes
import json
import sys
import time

import llama_cpp as llama
import numpy as np
from drive_llama_cpp import ignore_log


def quantize(source: str, target: str, file_type: str) -> None:
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    if llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(options)):
        sys.exit(f"llama.cpp cannot quantize {source}")


def load(path: str, vocab_only: bool):
    llama.llama_log_set(ignore_log, None)
    options = llama.llama_model_default_params()
    options.vocab_only = vocab_only
    model = llama.llama_model_load_from_file(path.encode(), options)
    if not model:
        sys.exit(f"llama.cpp cannot load {path}")
    return model, llama.llama_model_get_vocab(model)


def encode(vocab, text: str, parse_special: bool) -> list[int]:
    data = text.encode()
    ids = (llama.llama_token * (3 * len(data) + 8))()  # a space may become three bytes
    return ids[: llama.llama_tokenize(vocab, data, len(data), ids, len(ids), True, parse_special)]


def tokenize(path: str) -> None:
    _, vocab = load(path, vocab_only=True)
    print(json.dumps([encode(vocab, text, parse_special=True) for text in json.load(sys.stdin)]))


def perplexity(path: str, window_text: str, threads: str) -> None:
    """The method of `llama-perplexity`, which the Python package does not build."""
    window = int(window_text)
    model, vocab = load(path, vocab_only=False)
    ids = encode(vocab, json.load(sys.stdin), parse_special=False)
    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = window
    options.n_threads = options.n_threads_batch = int(threads)
    context = llama.llama_init_from_model(model, options)
    batch = llama.llama_batch_init(window, 0, 1)
    batch.n_tokens = window
    scored = range(window // 2, window - 1)
    losses = []
    for start in range(0, len(ids) - window + 1, window):
        tokens = ids[start : start + window]
        if llama.llama_vocab_get_add_bos(vocab):
            tokens[0] = llama.llama_vocab_bos(vocab)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, row, row in scored
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        if status := llama.llama_decode(context, batch):
            sys.exit(f"llama_decode returned {status}")
        shape = (len(scored), llama.llama_vocab_n_tokens(vocab))
        all_logits = np.ctypeslib.as_array(llama.llama_get_logits(context), shape)
        for row, logits in zip(scored, all_logits, strict=True):
            shifted = logits - logits.max()
            losses.append(float(np.log(np.exp(shifted).sum()) - shifted[tokens[row + 1]]))
    print(json.dumps({"perplexity": np.exp(np.mean(losses)), "num_scored_tokens": len(losses)}))


def save_logits(path: str, target: str, threads: str) -> None:
    """Of every token of one text, with a step for each chunk."""
    chunks = json.load(sys.stdin)
    model, vocab = load(path, vocab_only=False)
    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = sum(map(len, chunks))
    options.n_threads = options.n_threads_batch = int(threads)
    context = llama.llama_init_from_model(model, options)
    batch = llama.llama_batch_init(options.n_batch, 0, 1)
    rows = []
    for chunk in chunks:
        batch.n_tokens = len(chunk)
        for row, token in enumerate(chunk):
            batch.token[row], batch.pos[row], batch.logits[row] = token, len(rows) + row, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if status := llama.llama_decode(context, batch):
            sys.exit(f"llama_decode returned {status}")
        shape = (len(chunk), llama.llama_vocab_n_tokens(vocab))
        rows.extend(np.ctypeslib.as_array(llama.llama_get_logits(context), shape).copy())
    np.save(target, rows)


def time_cases(path: str, threads: str) -> None:
    """The method and defaults of `llama-batched-bench -fa on`, which the package does not build.

    A case is the length of a cached prefix, that of a prompt, the steps to decode and the number of
    requests. Its result is the seconds of the prompts, and those of each step.
    """
    model, vocab = load(path, vocab_only=False)
    cases = json.load(sys.stdin)
    size = llama.llama_vocab_n_tokens(vocab)
    print(json.dumps([time_case(model, size, int(threads), *case) for case in cases]))


def time_case(model, vocab_size, threads, prefix_len, prompt_len, num_steps, num_requests):
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_seq_max = prefix_len + prompt_len + 4096, num_requests
    options.n_batch = max(options.n_batch, prompt_len * num_requests)
    options.n_threads = options.n_threads_batch = threads
    options.flash_attn_type, options.swa_full = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, False
    context = llama.llama_init_from_model(model, options)
    batch, random = llama.llama_batch_init(options.n_batch, 0, 1), np.random.default_rng(0)

    def seconds(positions, requests):
        rows = [(request, position) for request in requests for position in positions]
        batch.n_tokens = len(rows)
        for row, (request, position) in enumerate(rows):
            batch.token[row], batch.pos[row] = int(random.integers(vocab_size)), position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, request
            batch.logits[row] = position == positions[-1]
        start = time.perf_counter()
        if status := llama.llama_decode(context, batch):
            sys.exit(f"llama_decode returned {status}")
        llama.llama_synchronize(context)
        return time.perf_counter() - start

    # A warm-up, which faults in all of the scratch that the prompt will use.
    seconds(range(min(max(prompt_len, 16), options.n_ubatch)), [0])
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    requests = range(num_requests)
    for start in range(0, prefix_len, options.n_batch):
        seconds(range(start, min(start + options.n_batch, prefix_len)), requests)
    end = prefix_len + prompt_len
    prompts = seconds(range(prefix_len, end), requests)
    steps = [seconds([end + step], requests) for step in range(num_steps)]
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    return prompts, steps


if __name__ == "__main__":
    llama.llama_backend_init()
    commands = {"quantize": quantize, "tokenize": tokenize, "perplexity": perplexity}
    (commands | {"logits": save_logits, "speed": time_cases})[sys.argv[1]](*sys.argv[2:])
