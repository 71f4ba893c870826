"""Each format of calls, the signs of a template that teaches it, and a tokenizer for them all."""

import tokenizers

from tests.checkpoints import CHAT_TEMPLATE, TOKENIZER_SIZE, edit_json, write_checkpoint

DEEPSEEK = [
    f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")
    for words in ("tool calls begin", "tool calls end", "tool call begin", "tool call end")
] + ["<\uff5ctool\u2581sep\uff5c>"]
SIGNS = {
    "hermes": "<tool_call>",
    "smollm2": "named SmolLM",
    "llama": "<|start_header_id|>ipython",
    "old mistral": "[TOOL_CALLS]",
    "new mistral": "[TOOL_CALLS][ARGS]",
    "qwen xml": "<tool_call><function=<parameter=",
    "lfm2": "<|tool_call_start|>",
    "pythonic": "[func_name1(",
    "gemma4": "<|tool_call><|channel>thought",
    "harmony": "<|start|><|channel|><|message|><|end|>",
    "muse": "<atem:invoke<|message|>",
    "glm45": "<tool_call><arg_key></arg_key>\n<arg_value>",
    "glm47": "<tool_call><arg_key></arg_key><arg_value>",
    "deepseek v3": f"{DEEPSEEK[2]}```json",
    "deepseek v3.1": DEEPSEEK[2],
    "granite": "<|tool_call|><|start_of_role|>",
}
MARKERS = [
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"),
    *("<|return|>", "<|eom|>", "<|eot|>", "<turn|>", "<tool_call>", "</tool_call>", "<arg_key>"),
    *("</arg_key>", "<arg_value>", "</arg_value>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>"),
    *("[THINK]", "[/THINK]", *DEEPSEEK),
]
IDS = {marker: token for token, marker in enumerate(MARKERS, TOKENIZER_SIZE)}
# With these, a model with random weights soon ends any thinking.
HASTE = {IDS[marker]: 50 for marker in ("<|end|>", "<|eom|>", "<channel|>")}


def template_of(name):
    return f"{{# {SIGNS[name]} #}}{{{{ tools or '' }}}}{CHAT_TEMPLATE}"


def write_marked_checkpoint(folder, are_special=True, **tokenizer_config):
    write_checkpoint(folder, vocab_size=TOKENIZER_SIZE + len(IDS), max_position_embeddings=4096)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (tokenizer.add_special_tokens if are_special else tokenizer.add_tokens)(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **tokenizer_config)
    return folder


def tools_of(strict=False, **schemas):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}
        for name, schema in schemas.items()
    ]
