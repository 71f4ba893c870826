"""Published templates: their prompts, the calls that they teach, and where later prompts part."""

import json
from os.path import commonprefix

import pytest

from ebbtide.chat.events import joined
from ebbtide.chat.formatter import ChatOptions
from ebbtide.chat.reply_parser import ReplyParser
from ebbtide.config.text import TextSettings
from ebbtide.sampling_params import SamplingParams
from ebbtide.serving.inputs.chat_plan import ChatPlanner
from ebbtide.tokenizer.tokenizer import Tokenizer
from tests.structured.schemas import record
from tests.structured.walks import Walker

# Each one's parser, and whether it teaches True and None.
FORMATS = {
    "Qwen3-Coder-Next": ("QwenXml", False),
    "Qwen3.5-4B": ("QwenXml", True),
    "Qwen3.6": ("QwenXml", False),
    "Qwen3.8-27B": ("QwenXml", False),
    "Nemotron-3.5-Lightning": ("QwenXml", True),
    "LFM2.5-1.2B-Instruct": ("Lfm2", True),
    "LFM3": ("QwenXml", False),
}
OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}
WRITE = record(
    path={"type": "string", "description": "Where <it> goes"},
    text={"type": "string"},
    mode={"type": "integer"},
    force={"type": "boolean"},
    owner=OPTIONAL,
    meta=record(tags={"type": "array", "items": OPTIONAL}),
)
TOOLS = [
    {
        "type": "function",
        "function": {"name": "write", "description": "Für's", "parameters": WRITE},
    },
    {"type": "function", "function": {"name": "now"}},
]
TEXT = '\n{"it\'s": [1]}\\\n  <b>日本</b>\n'
ARGUMENTS = {"path": "007", "text": TEXT, "mode": 644, "force": True, "owner": None}
CALLS = [("write", ARGUMENTS | {"meta": {"tags": ["a", None]}}), ("now", {})]
SYSTEM = {"role": "system", "content": "Be brief."}


def turn(number, spell=json.dumps):
    """A question, two calls, their results, a call, its result and an answer."""

    def step(label, calls):
        ids = [f"{label}{index}" for index in range(len(calls))]
        listed = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": spell(values)}}
            for id_, (name, values) in zip(ids, calls, strict=True)
        ]
        thought = {"role": "assistant", "content": "", "reasoning_content": f"Think {label}."}
        results = [{"role": "tool", "tool_call_id": id_, "content": f"Did {id_}"} for id_ in ids]
        return [thought | {"tool_calls": listed}, *results]

    return [
        {"role": "user", "content": f"{number}: do it."},
        *step(f"a{number}", CALLS),
        *step(f"b{number}", CALLS[1:]),
        {"role": "assistant", "content": "Done.", "reasoning_content": "All is well."},
    ]


@pytest.fixture(scope="module", params=FORMATS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def template(name, shared_data):
    return (shared_data / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def plan(tiny_llama, template):
    planner = ChatPlanner(Tokenizer(tiny_llama), TextSettings())

    def plan(messages, tools=TOOLS, **options):
        return planner.plan(messages, ChatOptions(template, tools, **options), True)

    return plan


@pytest.fixture(scope="module")
def reference(tiny_llama):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.mark.parametrize("system", [[], [SYSTEM]])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_tools_and_results_render_as_in_transformers(plan, reference, template, system, variables):
    for length in (1, 4, 8, 13):
        expected = reference.apply_chat_template(
            system + (turn(1, dict) + turn(2, dict))[:length],
            tools=TOOLS,
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
        messages = system + (turn(1) + turn(2))[:length]
        assert plan(messages, chat_template_kwargs=variables).prompt == expected
    assert all(text in expected for text in ("Where <it> goes", "日本", "Did b20"))


def test_the_calls_that_a_template_writes_are_read_back_and_allowed(plan, name):
    chat = plan(turn(1)[:1], tool_choice="required")
    tool_parser, thinking = chat.form.tool_parser, chat.form.thinking
    assert (type(tool_parser).__name__, tool_parser.syntax.has_python_words) == FORMATS[name]
    later = plan(turn(1)[:4]).prompt
    assert later.startswith(chat.prompt)
    reply = later.removeprefix(chat.prompt).partition("<|im_end|>")[0]
    for size in (1, 2, 3, 7, len(reply)):
        reader = ReplyParser(chat.form)
        pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
        events = [event for piece in pieces for event in reader.read(piece, False)]
        reasoning, content, calls = joined(events + reader.read("", True))
        assert (reasoning, content) == ("Think a1." if thinking else "", "")
        found = [(call.name, call.arguments) for call in calls]
        assert found == [(tool, json.dumps(each, ensure_ascii=False)) for tool, each in CALLS]
    grammar = chat.sampling_params(SamplingParams()).structured_outputs.grammar
    assert Walker(grammar, "grammar").takes(reply.rpartition("</think>")[2])


@pytest.mark.parametrize("keeps_thinking", [True, False])
def test_a_checkpoint_lies_where_each_later_prompt_parts(plan, keeps_thinking):
    """Or the later prompt goes on from the end of an earlier one, which has a checkpoint too."""
    messages = [SYSTEM, *turn(1), *turn(2), *turn(3)]
    kept = []
    previous = ""
    for length in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
        history = [dict(message) for message in messages[:length]]
        last_user = max(n for n, each in enumerate(history) if each["role"] == "user")
        for message in [] if keeps_thinking else history[:last_user]:
            message.pop("reasoning_content", None)
        chat = plan(history)
        shared = len(commonprefix([previous, chat.prompt]))  # noqa: RUF071
        hit = max((len(each) for each in kept if chat.prompt.startswith(each)), default=0)
        assert hit >= shared - len("<think>\n")
        kept += [chat.prompt[:end] for end in (*chat.checkpoints, None)]
        previous = chat.prompt


@pytest.mark.parametrize(
    "start", [[], [SYSTEM], [SYSTEM, {"role": "developer", "content": "And kind."}]]
)
def test_the_first_checkpoint_is_all_that_other_conversations_share(plan, start):
    one, other = plan(start + turn(1)[:4]), plan(start + turn(2)[:1])
    shared = commonprefix([one.prompt, other.prompt])  # noqa: RUF071
    assert "Where <it> goes" in shared
    assert one.checkpoints[0] == other.checkpoints[0] == len(shared)
