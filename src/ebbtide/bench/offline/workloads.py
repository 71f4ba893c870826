"""The standard workloads, by which the project states its speed."""

from dataclasses import dataclass

STANDARD_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class Workload:
    """Random prompts, all submitted at once, greedy, with the end token ignored."""

    requests: int
    input_len: int
    output_len: int


DEFAULT = Workload(1000, 1024, 128)  # without --workload, as in vLLM
OUTPUT_LEN_HELP = f"(default: {DEFAULT.output_len}; for sharegpt, each recorded answer's)"
WORKLOADS = {
    "single": Workload(1, 128, 128),
    "decode": Workload(64, 48, 256),
    "long": Workload(16, 1500, 50),
}

# `chat` is MT-Bench's two-turn questions after one system prompt, greedy, the end token ignored.
CHAT_SYSTEM_PROMPT_LEN = 500
CHAT_OUTPUT_LEN = 128
CHAT_CONCURRENCY = 8
