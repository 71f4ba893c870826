"""The cells of the `real` workloads, which every engine is timed on."""

from dataclasses import dataclass

ONE, MANY, PROMPT, TURN = "one request", "16 requests", "prompt", "turn"
MODELS = ("Qwen3-4B", "Qwen3.5-27B", "Qwen3.5-35B-A3B")
FILE_TYPES = ("Q4_K_M", "Q8_0")

NUM_REQUESTS, SHORT_PROMPT = 16, 4
NUM_STEPS = {ONE: 12, MANY: 6}
TURN_INPUT, TURN_OUTPUT = 256, 64


@dataclass(frozen=True)
class Setup:
    threads: int
    prompt_len: int
    # What is cached before the turn: a multiple of its input, or 0 to leave that cell out.
    prefix_len: int
