# Written by Ebbtide 0.1.0.
version: 1

# Device
device: auto  # derived: no GPU can be used

# CPU
num-threads: 1  # file: given in two.yaml, line 2

# Parallel
tensor-parallel-size: 1  # default: Ranks that each hold a part of every model: one for each GPU, or for each share of the CPU's cores
distributed-executor-backend: mp  # default: Where the other ranks run: `mp` is processes on this machine, and `ray` is a Ray cluster

# Budget
memory-limit: 4294967296  # file: given in two.yaml, line 1
gpu-memory-utilization: null  # default: vLLM's name for memory_limit as a fraction
host-memory-limit: null  # default: On a GPU, what memory_limit is on the CPU: the most of the host's memory
elastic-kv: true  # default: memory then follows the load

# Profile
profile-result-dir: null  # default: Folder for the traces of profiles
profiler-config: null  # default: vLLM's way to give profile_result_dir, as its key torch_profiler_dir

# Server
host: "127.0.0.1"  # default: Address to listen on; 0.0.0.0 takes calls from other hosts
port: 8000  # default: Port to listen on; 0 picks a free one
uds: null  # default: Listen on this Unix socket in place of a host and port
root-path: null  # default: Path prefix under which a proxy offers the server
api-key: []  # default: Keys that clients may send as `Authorization: Bearer KEY`
ssl-keyfile: null  # default: Private key for TLS, in PEM format
ssl-certfile: null  # default: Certificate chain in PEM format; turns TLS on
ssl-ca-certs: null  # default: Authorities that sign clients' certificates
ssl-cert-reqs: 0  # default: Client certificates: 0 ignored, 1 optional, 2 required
ssl-ciphers: null  # default: OpenSSL cipher list for TLS 1.2
allowed-origins: []  # default: Origins whose web pages may call the server (CORS); `*` is all
allowed-methods: ["*"]  # default: Methods that those pages may use
allowed-headers: ["*"]  # default: Headers that those pages may send
allow-credentials: false  # default: Let those pages send cookies
enable-admin-routes: false  # default: Offer the routes that add and remove models, change the memory limit, sleep, profile and reset the prefix cache
enable-sleep-mode: false  # default: Offer /sleep, /wake_up and /is_sleeping
trust-request-chat-template: false  # default: Let a request bring its own chat template, which runs in a sandbox
max-num-queued-reqs: 4096  # default: Sequences that one model may have waiting or running; more get status 429
max-body-bytes: 16777216  # default: Largest request body; more gets status 413
client-timeout: 60.0  # default: Seconds that a client may stall while sending its request or reading the reply
stall-timeout: 20.0  # default: Seconds without progress in the engine after which /health fails, or a batch job stops
shutdown-timeout: 120.0  # default: Seconds that open requests get to finish after SIGTERM
stream-interval: 1  # default: each token is sent as soon as it is made
sse-keep-alive-interval: 15.0  # default: Seconds of silence after which a stream gets a comment line; 0 is never
response-role: assistant  # default: The role that chat replies carry
return-tokens-as-token-ids: false  # default: Write tokens in logprobs as `token_id:N`
enable-force-include-usage: false  # default: Put usage in every streamed chunk
disable-log-stats: false  # default: Leave out the line of statistics every 10 seconds
enable-log-requests: false  # default: Log each request with its prompt
disable-log-requests: false  # default: Log no requests; overrides the setting above
max-log-len: 1000  # default: Characters or token ids of a prompt to log
disable-uvicorn-access-log: false  # default: Leave out the line for each HTTP request
uvicorn-log-level: info  # default: How much the HTTP layer logs

# Cluster
data-parallel-size: 1  # default: Replicas, each with all the models, on Ray
data-parallel-size-local: null  # default: Most replicas on one node, which share its cores and its memory limit in equal parts
ray-address: null  # default: The Ray cluster to run on: its head's `HOST:PORT`, `auto` for the one that this machine is in, or `local` for a private one
routing-policy: prefix  # default: How a request finds its replica
autoscaling-config: null  # default: Lets the number of replicas follow the load, from data_parallel_size up to its key `max_replicas`

# What was left to Ebbtide came to this. Only `config --diff` reads it.
effective:
  device: {"value": "cpu"}

models:
  -

    # Model
    model: "./model"  # file: given in two.yaml, line 5
    served-model-name: ["a"]  # file: given in two.yaml, line 5
    revision: null  # default: The branch, tag or commit of a hub model
    hf-token: null  # default: The hub token for gated and private models
    hf-overrides: null  # default: A JSON object whose entries replace those of the model's config.json
    download-dir: null  # default: Where downloaded models are kept
    load-format: auto  # default: `auto` reads safetensors, or GGUF where there is nothing else; `gguf` prefers GGUF
    dtype: auto  # derived: models run in it, whatever they are stored in
    quantization: null  # default: rounding changes answers, so only you choose it
    quantization-cache-dir: null  # default: Where weights that took over 3 s of work to quantize are kept for the next start, or `off`
    kv-cache-dtype: auto  # default: 16 bits, since rounding to 8 changes answers
    max-model-len: 512  # file: given in two.yaml, line 3
    enforce-eager: false  # default: on a GPU, CUDA graphs make small steps quicker
    max-seq-len-to-capture: null  # default: On a GPU, a step with a longer sequence than this runs without a CUDA graph
    generation-config: auto  # default: Where sampling defaults come from: `auto` is the model's generation_config.json, `vllm` is neutral defaults, and anything else is a folder that holds such a file
    override-generation-config: null  # default: A JSON object whose entries replace those of the generation config
    seed: null  # default: Seeds dummy weights, and requests that bring no seed of their own

    # Text
    tokenizer: null  # default: Hub id or folder of the tokenizer, if it is not the model's own
    tokenizer-revision: null  # default: Branch, tag or commit of the tokenizer on the hub
    skip-tokenizer-init: false  # default: Load no tokenizer: prompts are token ids, and outputs have no text
    chat-template: null  # default: Jinja chat template to use in place of the model's: a file, or the text itself
    default-chat-template-kwargs: null  # default: Variables for the chat template, as JSON
    enable-auto-tool-choice: true  # default: Let the model decide whether to call a tool; if off, `tool_choice` auto is refused
    exclude-tools-when-tool-choice-none: false  # default: Leave the tools out of the prompt when `tool_choice` is none
    tool-call-parser: auto  # default: The format of the model's tool calls; auto goes by the chat template
    reasoning-parser: auto  # default: The markers of the model's thinking; auto goes by the chat template
    structured-outputs-config: null  # default: Options for all structured output, as JSON: `disable_any_whitespace`, `disable_additional_properties`, `enable_in_reasoning`, `reasoning_parser`, `backend`
    guided-decoding-backend: guidance  # default: vLLM's choice of a library
    max-logprobs: 20  # default: Most tokens that a request may have listed at each position; -1 is all

    # Scheduler
    preset: latency  # file: given in two.yaml, line 5
    max-num-seqs: 128  # default: on a CPU a larger batch is hardly faster, and slows every stream
    max-num-batched-tokens: 1024  # preset: short steps, so that a prompt's first token does not wait for later prompts: a step's fixed cost is that of about 258 tokens, and 128 running sequences should leave half to prompts
    enable-chunked-prefill: true  # default: a long prompt then holds up others for one step at a time
    scheduling-policy: fcfs  # default: clients cannot push ahead of each other
    preemption-mode: recompute  # default: it needs no swap file, and what is still cached is not computed again
    num-lookahead-slots: 0  # default: drafts and further steps reserve their own
    num-scheduler-steps: 1  # default: a decision costs little, and steps that are decided ahead have no drafts
    multi-step-stream-outputs: true  # default: streams stay even

    # Cache
    block-size: 16  # default: prefixes are shared in whole blocks, and larger ones are no faster on a CPU
    enable-prefix-caching: true  # default: it uses only memory that nothing else wants
    prefix-cache-ttl: 0.0  # preset: a prompt that begins like an earlier one starts at once, after any pause
    kv-cache-memory-bytes: null  # default: Most memory for this model's KV cache
    num-gpu-blocks-override: null  # default: Most blocks in this model's KV cache, in place of kv_cache_memory_bytes
    swap-space: 4.0  # default: GiB of swap file for the KV of preempted requests
    swap-dir: null  # default: Folder for the swap file; by default the temporary one
    unload-after-idle: 0.0  # default: Seconds without a request after which the model's weights are unloaded; 0 is never

    # Speculation
    speculative-config: null  # derived: n-gram drafts need no second model, and shrink to nothing where they do not pay
    spec-method: null  # default: The speculative config's `method`
    spec-model: null  # default: The speculative config's `model`
    spec-tokens: null  # default: The speculative config's `num_speculative_tokens`
    speculative-model: null  # default: vLLM 0.6's spelling of `model`; `[ngram]` chooses n-gram drafts
    num-speculative-tokens: null  # default: vLLM 0.6's spelling of the key of that name; 0 turns speculation off
    ngram-prompt-lookup-min: null  # default: vLLM 0.6's spelling of `prompt_lookup_min`
    ngram-prompt-lookup-max: null  # default: vLLM 0.6's spelling of `prompt_lookup_max`
    speculative-model-quantization: null  # default: vLLM 0.6's spelling of the draft model's `quantization`
    speculative-max-model-len: null  # default: vLLM 0.6's spelling of the draft model's `max_model_len`

    # What was left to Ebbtide came to this. Only `config --diff` reads it.
    effective:
      dtype: {"value": "bfloat16"}
      seed: {"value": 0}
      speculative-config: {"value": {"method": "ngram", "num_speculative_tokens": 11, "prompt_lookup_min": 2, "prompt_lookup_max": 16, "adaptive": true}}
  -

    # Model
    model: "./model"  # file: given in two.yaml, line 6
    served-model-name: []  # derived: the model's name as it was given
    revision: null  # default: The branch, tag or commit of a hub model
    hf-token: null  # default: The hub token for gated and private models
    hf-overrides: null  # default: A JSON object whose entries replace those of the model's config.json
    download-dir: null  # default: Where downloaded models are kept
    load-format: auto  # default: `auto` reads safetensors, or GGUF where there is nothing else; `gguf` prefers GGUF
    dtype: auto  # derived: models run in it, whatever they are stored in
    quantization: null  # default: rounding changes answers, so only you choose it
    quantization-cache-dir: null  # default: Where weights that took over 3 s of work to quantize are kept for the next start, or `off`
    kv-cache-dtype: auto  # default: 16 bits, since rounding to 8 changes answers
    max-model-len: 512  # file: given in two.yaml, line 3
    enforce-eager: false  # default: on a GPU, CUDA graphs make small steps quicker
    max-seq-len-to-capture: null  # default: On a GPU, a step with a longer sequence than this runs without a CUDA graph
    generation-config: auto  # default: Where sampling defaults come from: `auto` is the model's generation_config.json, `vllm` is neutral defaults, and anything else is a folder that holds such a file
    override-generation-config: null  # default: A JSON object whose entries replace those of the generation config
    seed: 5  # file: given in two.yaml, line 6

    # Text
    tokenizer: null  # default: Hub id or folder of the tokenizer, if it is not the model's own
    tokenizer-revision: null  # default: Branch, tag or commit of the tokenizer on the hub
    skip-tokenizer-init: false  # default: Load no tokenizer: prompts are token ids, and outputs have no text
    chat-template: null  # default: Jinja chat template to use in place of the model's: a file, or the text itself
    default-chat-template-kwargs: null  # default: Variables for the chat template, as JSON
    enable-auto-tool-choice: true  # default: Let the model decide whether to call a tool; if off, `tool_choice` auto is refused
    exclude-tools-when-tool-choice-none: false  # default: Leave the tools out of the prompt when `tool_choice` is none
    tool-call-parser: auto  # default: The format of the model's tool calls; auto goes by the chat template
    reasoning-parser: auto  # default: The markers of the model's thinking; auto goes by the chat template
    structured-outputs-config: null  # default: Options for all structured output, as JSON: `disable_any_whitespace`, `disable_additional_properties`, `enable_in_reasoning`, `reasoning_parser`, `backend`
    guided-decoding-backend: guidance  # default: vLLM's choice of a library
    max-logprobs: 20  # default: Most tokens that a request may have listed at each position; -1 is all

    # Scheduler
    preset: null  # default: with no preset, the defaults suit a mixed load
    max-num-seqs: 128  # default: on a CPU a larger batch is hardly faster, and slows every stream
    max-num-batched-tokens: 2048  # derived: long enough for prompts to run at full speed on a CPU
    enable-chunked-prefill: true  # default: a long prompt then holds up others for one step at a time
    scheduling-policy: fcfs  # default: clients cannot push ahead of each other
    preemption-mode: recompute  # default: it needs no swap file, and what is still cached is not computed again
    num-lookahead-slots: 0  # default: drafts and further steps reserve their own
    num-scheduler-steps: 1  # default: a decision costs little, and steps that are decided ahead have no drafts
    multi-step-stream-outputs: true  # default: streams stay even

    # Cache
    block-size: 64  # file: given in two.yaml, line 6
    enable-prefix-caching: true  # default: it uses only memory that nothing else wants
    prefix-cache-ttl: 600.0  # default: it outlasts the pauses of a conversation, and an idle server still shrinks
    kv-cache-memory-bytes: null  # default: Most memory for this model's KV cache
    num-gpu-blocks-override: null  # default: Most blocks in this model's KV cache, in place of kv_cache_memory_bytes
    swap-space: 4.0  # default: GiB of swap file for the KV of preempted requests
    swap-dir: null  # default: Folder for the swap file; by default the temporary one
    unload-after-idle: 0.0  # default: Seconds without a request after which the model's weights are unloaded; 0 is never

    # Speculation
    speculative-config: {"method": "none"}  # file: given in two.yaml, line 6
    spec-method: null  # default: The speculative config's `method`
    spec-model: null  # default: The speculative config's `model`
    spec-tokens: null  # default: The speculative config's `num_speculative_tokens`
    speculative-model: null  # default: vLLM 0.6's spelling of `model`; `[ngram]` chooses n-gram drafts
    num-speculative-tokens: null  # default: vLLM 0.6's spelling of the key of that name; 0 turns speculation off
    ngram-prompt-lookup-min: null  # default: vLLM 0.6's spelling of `prompt_lookup_min`
    ngram-prompt-lookup-max: null  # default: vLLM 0.6's spelling of `prompt_lookup_max`
    speculative-model-quantization: null  # default: vLLM 0.6's spelling of the draft model's `quantization`
    speculative-max-model-len: null  # default: vLLM 0.6's spelling of the draft model's `max_model_len`

    # What was left to Ebbtide came to this. Only `config --diff` reads it.
    effective:
      served-model-name: {"value": ["./model"]}
      dtype: {"value": "bfloat16"}
