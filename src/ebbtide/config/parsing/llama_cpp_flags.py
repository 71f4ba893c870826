"""What to write in place of the flags that people bring from llama.cpp."""

_SAMPLING = (
    "Set it in each request, or as the default with --override-generation-config "
    "'{{\"{}\": VALUE}}'."
)
_ADVICE = {
    "-m": "Name the model without a flag: a GGUF file, a folder or a hub id.",
    "-hf -hfr --hf-repo -hff --hf-file": "Name the model without a flag, as OWNER/REPO:Q4_K_M.",
    "-a --alias": "Use --served-model-name.",
    "-c --ctx-size": "Use --max-model-len. By default it is as much of the model's as fits.",
    "-t --threads -tb --threads-batch": "Use --num-threads. By default every core is used.",
    "-np --parallel": "Use --max-num-seqs. Requests are batched by default.",
    "-b --batch-size -ub --ubatch-size": "Use --max-num-batched-tokens.",
    "-ngl --n-gpu-layers --gpu-layers -dev": "Use --device cuda or --device cpu, for all layers.",
    "-sm --split-mode -ts --tensor-split": "Use --tensor-parallel-size.",
    "-ctk -ctv --cache-type-k --cache-type-v": "Use --kv-cache-dtype int8.",
    "-md --model-draft --draft-max --draft-min": "Use --speculative-config.",
    "--lora": "Use --enable-lora --lora-modules NAME=PATH.",
    "--chat-template-file": "Use --chat-template, which takes a file too.",
    "--chat-template-kwargs": "Use --default-chat-template-kwargs.",
    "--reasoning-format": "Leave it out: thinking is returned in `reasoning`.",
    "--embedding --embeddings --rerank --reranking": "Leave it out: a model's files say its task.",
    "--pooling": "Use --pooler-config.",
    "--api-key-file": "Use --api-key, or $EBBTIDE_API_KEY.",
    "--api-prefix": "Use --root-path.",
    "--ssl-key-file": "Use --ssl-keyfile.",
    "--ssl-cert-file": "Use --ssl-certfile.",
    "--slot-save-path": "Use --prefix-cache-dir.",
    "--sleep-idle-seconds": "Use --unload-after-idle.",
    "--models-max": "Use --memory-limit: models are loaded and unloaded to stay within it.",
    "-fa --flash-attn --jinja -cb --cont-batching --metrics": "Leave it out: it is always on.",
    "--mlock --no-mmap --numa": "Leave it out: weights are read into memory, on each NUMA node.",
    "-n --n-predict --predict": _SAMPLING.format("max_new_tokens"),
    "--temp": _SAMPLING.format("temperature"),
    "--top-k": _SAMPLING.format("top_k"),
    "--top-p": _SAMPLING.format("top_p"),
    "--min-p": _SAMPLING.format("min_p"),
    "--repeat-penalty": _SAMPLING.format("repetition_penalty"),
}

LLAMA_CPP_FLAGS = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}
