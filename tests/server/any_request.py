"""Makes random bodies for every route, with each field from empty to its documented maximum."""

import functools
import json
import math

from PIL import Image

from ebbtide import sampling_params as sampling
from ebbtide.chat.messages import MAX_ITEMS, MAX_MESSAGES
from ebbtide.chat.sandbox import MAX_TEMPLATE_CHARACTERS
from ebbtide.request import MAX_BEAM_WIDTH
from ebbtide.sampling_params import MAX_GRAMMAR_CHOICES
from ebbtide.server.anthropic.requests import CountTokensRequest
from ebbtide.server.openai import requests
from ebbtide.server.openai.requests import MAX_PROMPTS, MAX_REQUEST_ID_CHARACTERS
from ebbtide.server.openai.responses.requests import ResponseRequest
from ebbtide.server.pooling.requests import CommonFields
from ebbtide.serving.inputs.processor import MAX_SALT_CHARACTERS
from ebbtide.structured.checker import MAX_GRAMMAR_CHARACTERS
from tests.checkpoints import CHAT_TEMPLATE
from tests.pictures import data_url, picture, png_claiming, saved, url_part
from tests.server.any_message import message_makers
from tests.server.any_pooling import pooling_fields, pooling_makers
from tests.server.responses.any_response import response_makers

VOCAB_SIZE, CONTEXT, MAX_BODY, MAX_LOGPROBS = 49_152, 32_768, 16 * 2**20, 20
UNITS = ["tide and ebb, ", "1", " ", "x", "潮汐", "😀.", '{"a":[', "\n", "\0", "<|im_end|>"]
# Fields that exclude one another. A body mostly has one of each, so that it is mostly taken.
CONSTRAINTS = ("response_format", "structured_outputs", "structural_tag", "guided_json")
CONSTRAINTS += ("guided_regex", "guided_choice", "guided_grammar", "use_beam_search", "tools")
CONSTRAINTS += ("text", "output_config", "output_format")
REQUIRED = ("prompt", "messages", "input", "tokens", "memory_limit", "lora_name", "lora_path")


@functools.cache
def _images():
    files = [saved(picture(20 + seed, 30, seed)) for seed in range(5)]
    # Decoded, these take 48 MB and 400 MB.
    files += [saved(Image.new("RGB", (4000, 3000), "teal"), "JPEG", orientation=6)]
    files += [png_claiming(10_000, 10_000), png_claiming(3000, 3000)]
    return files


class Maker:
    def __init__(self, random, model, limit, adapters):
        """`adapters` are folders. A server has each under its folder's name, or may load it so."""
        self._adapters = adapters
        self.random, self._model, self._limit = random, model, limit
        self._most = MAX_BODY
        self.has_images = False  # the body being made is for the model "vision"

    def size(self, most):
        """Empty or the most now and then, and otherwise of any order of magnitude."""
        most, roll = min(most, self._most), self.random.random()
        if roll < 0.25:
            return most if roll < 0.22 else 0
        return int(math.exp(self.random.uniform(0, math.log(most + 1))))

    def text(self, most):
        unit, length = self.random.choice(UNITS), self.size(most)
        return (unit * (length // len(unit) + 1))[:length]

    def many(self, make, most, room=MAX_BODY // 2):
        """`make` takes the room for one item, and is called only a few times."""
        count = self.size(most)
        kinds = [make(max(room // max(count, 1), 1)) for _ in range(3)]
        return [kinds[index % 3] for index in range(count)]

    def ids(self, most):
        first = self.random.randrange(VOCAB_SIZE)
        return [(first + index) % VOCAB_SIZE for index in range(self.size(most))]

    def flag(self):
        return self.random.random() < 0.6

    def phrases(self, most):
        longest = sampling.MAX_PHRASE_CHARACTERS - 5
        made = self.many(lambda room: self.text(min(room, longest)), most, MAX_BODY // 8)
        return [f"{index}{phrase}" for index, phrase in enumerate(made)]

    def prompt(self):
        def one(room):
            return self.text(room) if as_text else self.ids(min(room // 6 + 1, CONTEXT))

        as_text = self.flag()
        return one(MAX_BODY - 4096) if self.flag() else self.many(one, MAX_PROMPTS)

    def image(self, room):
        """A file: small, of many pixels, damaged or padded."""
        return self.random.choice(_images()) + bytes(self.size(room // 2))

    def message(self, room):
        role = self.random.choice(["system", "user", "user", "assistant", "tool"])
        message = {"role": role, "content": self.text(room)}
        if self.random.random() < 0.2:
            parts = min(MAX_ITEMS, room // 32 + 1)
            message["content"] = self.many(
                lambda left: {"type": "text", "text": self.text(left)}, parts, room
            )
        if role != "assistant" and self.has_images:
            message["content"] = [
                url_part(data_url(self.image(room))),
                {"text": self.text(room // 2)},
            ]
        if role == "assistant" and self.flag():
            call = {
                "id": "1",
                "function": {"name": "f", "arguments": json.dumps([self.text(room)])},
            }
            message["tool_calls"] = [call]
        return message

    def schema(self, room=MAX_GRAMMAR_CHARACTERS):
        kinds = [{"type": "integer"}, {"type": "string", "maxLength": self.size(60_000)}]
        kinds.append({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": self.flag()})
        keys = {
            f"k{index}": self.random.choice(kinds) for index in range(self.size(room // 80 + 1))
        }
        schema = {"type": "object", "properties": keys, "required": list(keys)}
        for _ in range(self.size(28)):
            schema = {"type": "array", "items": schema, "minItems": 1}
        return schema

    def tools(self):
        def parameters(room):
            return {"type": "object", "properties": {"v": self.schema(room)}}

        schemas = self.many(parameters, MAX_ITEMS, MAX_GRAMMAR_CHARACTERS)
        functions = ({"name": f"f{at}", "parameters": each} for at, each in enumerate(schemas))
        return [{"type": "function", "function": function} for function in functions]

    def regex(self):
        return f"(a|b)*a(a|b){{{self.size(30)}}}[a-z]{{0,{self.size(10_000)}}}"

    def grammar(self):
        rules = [f'r{at} ::= r{at + 1} r{at + 1} | r{at + 1} | "a"' for at in range(self.size(60))]
        return "\n".join(["root ::= r0+", *rules, f"r{len(rules)} ::= [a-z ]"])

    def tags(self):
        structure = {"begin": "<f>", "schema": self.schema(), "end": "</f>"}
        return {"structures": [structure], "triggers": ["<f"]}

    def makers(self):
        """For each field of any route."""
        random, size = self.random, self.size
        constraints = {
            "json": self.schema,
            "regex": self.regex,
            "grammar": self.grammar,
            "choice": lambda: [f"choice {index}" for index in range(size(MAX_GRAMMAR_CHOICES))],
        }
        structured = constraints | {"json_object": self.flag}
        formats = [
            lambda: {"type": random.choice(["text", "json_object"])},
            lambda: {"type": "json_schema", "json_schema": {"schema": self.schema()}},
            lambda: {"type": "structural_tag", **self.tags()},
        ]
        flags = """ignore_eos detokenize skip_special_tokens spaces_between_special_tokens echo
            include_stop_str_in_output stream add_special_tokens use_beam_search return_token_ids
            return_tokens_as_token_ids add_generation_prompt continue_final_message
            parallel_tool_calls include_reasoning return_token_strs
            load_inplace is_3d_lora_weight return_progress"""
        lengths = "max_tokens max_completion_tokens truncate_prompt_tokens stream_interval"
        return {
            **dict.fromkeys(flags.split(), self.flag),
            **dict.fromkeys(lengths.split(), lambda: size(CONTEXT)),
            **dict.fromkeys(("top_p", "min_p", "temperature", "length_penalty"), random.random),
            **dict.fromkeys(
                ("presence_penalty", "frequency_penalty"), lambda: random.uniform(-2, 2)
            ),
            **dict.fromkeys(
                ("logprobs", "top_logprobs", "prompt_logprobs"), lambda: size(MAX_LOGPROBS)
            ),
            **{f"guided_{kind}": make for kind, make in constraints.items()},
            "model": lambda: self._model if self.flag() else random.choice(self._adapters).name,
            "lora_name": lambda: random.choice(
                [random.choice(self._adapters).name, self.text(300)]
            ),
            "lora_path": lambda: str(random.choice(self._adapters)),
            "lora_int_id": lambda: size(2**62),
            "base_model_name": lambda: self._model,
            "prompt": self.prompt,
            "suffix": lambda: self.text(MAX_BODY // 2),
            "tokens": lambda: self.ids(MAX_BODY // 7),
            "messages": lambda: self.many(self.message, MAX_MESSAGES),
            "n": lambda: size(random.choice([MAX_BEAM_WIDTH, sampling.MAX_CHOICES])),
            "best_of": lambda: random.choice([1, 1, size(MAX_BEAM_WIDTH)]),
            "min_tokens": lambda: size(random.choice([2, CONTEXT])),
            "thinking_token_budget": lambda: size(CONTEXT),
            "top_k": lambda: size(VOCAB_SIZE),
            "repetition_penalty": lambda: random.uniform(0.5, 2),
            "seed": lambda: size(2**62),
            "priority": lambda: size(2**62),
            "stop": lambda: self.phrases(sampling.MAX_STOP_STRINGS),
            "bad_words": lambda: self.phrases(sampling.MAX_BAD_WORDS),
            "stop_token_ids": lambda: self.ids(sampling.MAX_STOP_TOKEN_IDS),
            "allowed_token_ids": lambda: self.ids(sampling.MAX_LISTED_TOKEN_IDS),
            "logit_bias": lambda: dict.fromkeys(self.ids(VOCAB_SIZE), random.uniform(-5, 5)),
            "stream_options": lambda: {
                "include_usage": True,
                "continuous_usage_stats": self.flag(),
            },
            "cache_salt": lambda: self.text(MAX_SALT_CHARACTERS),
            "request_id": lambda: self.text(MAX_REQUEST_ID_CHARACTERS),
            "response_format": lambda: random.choice(formats)(),
            "structured_outputs": lambda: {
                kind: make() for kind, make in random.sample(list(structured.items()), 1)
            },
            "structural_tag": lambda: json.dumps(self.tags()),
            "guided_whitespace_pattern": lambda: f" {{0,{size(100)}}}",
            "documents": lambda: self.many(lambda room: {"text": self.text(room)}, MAX_ITEMS),
            "chat_template": lambda: (
                CHAT_TEMPLATE
                + "{{ tools | tojson(indent=4) }}{{ documents | tojson }}"
                + "x" * size(MAX_TEMPLATE_CHARACTERS - 512)
            ),
            "chat_template_kwargs": lambda: {"notes": self.many(self.text, 2**20)},
            "mm_processor_kwargs": lambda: {"max_pixels": size(2**18)},
            "media_io_kwargs": lambda: {"image": {"rgba_background_color": [size(255)] * 3}},
            "tools": self.tools,
            "tool_choice": lambda: random.choice(["none", "auto", "required", "required"]),
            "reasoning_effort": lambda: random.choice(["none", "low", "high"]),
            "memory_limit": lambda: self._limit,
        }

    def body(self, shape):
        makers, share = self.makers(), self.random.choice([0.03, 0.1, 0.1, 0.3])
        if shape is ResponseRequest:
            makers |= response_makers(self, MAX_BODY - 4096)
        if is_anthropic := issubclass(shape, CountTokensRequest):
            makers |= message_makers(self)
        if is_pooling := issubclass(shape, CommonFields):
            makers |= pooling_makers(self, shape)
        names = list(shape.__struct_fields__)
        is_chat = not is_pooling and not {"messages", "input"}.isdisjoint(names)
        self.has_images = is_chat and self.random.random() < 0.25
        if self.has_images:
            makers["model"], share = lambda: "vision", 0.03
        assert makers.keys() >= set(names), "a new field needs a maker"
        chosen = {name for name in names if self.random.random() < share or name in REQUIRED}
        chosen |= {
            name for name in ("n", "logprobs", "stream", "echo") if self.random.random() < 0.3
        }
        if shape is ResponseRequest:  # only one that ends is stored
            chosen = chosen.intersection(names) | {"max_output_tokens"}
        if is_anthropic:
            chosen.intersection_update(names)
        if is_pooling:
            chosen = pooling_fields(self.random, shape, chosen)
        if constraints := sorted(chosen.intersection(CONSTRAINTS)):
            chosen -= set(constraints) - {self.random.choice(constraints)}
        if shape is requests.TokenizeRequest:
            chosen.discard(self.random.choice(["prompt", "messages"]))
            makers["prompt"] = lambda: self.text(MAX_BODY - 4096)
        # With every field large, a body would nearly always be refused for one of them.
        large = self.random.sample(
            sorted(chosen), min(self.random.choice([1, 1, 2, 4]), len(chosen))
        )
        body = {}
        for name in sorted(chosen | ({"model"} & set(names))):
            self._most = MAX_BODY if name in large else 12
            body[name] = makers[name]()
        self._most = MAX_BODY
        if "messages" in body and "logprobs" in body:
            body["top_logprobs"], body["logprobs"] = body["logprobs"], True
        return json.dumps(body, ensure_ascii=self.flag(), separators=(",", ":")).encode()
