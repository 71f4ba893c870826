import io
import shlex

import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.cli import main
from ebbtide.cli.replies import Delta, ReplyPrinter
from tests.checkpoints import CHAT_TEMPLATE, copy_checkpoint, edit_json
from tests.cli.program import start

COUNT = "red green blue " * 8 + "red"


@pytest.fixture
def ebbtide(capsys, monkeypatch):
    def run(line, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        status = main(shlex.split(line))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def model(tiny_llama):
    return shlex.quote(str(tiny_llama))


@pytest.fixture
def conversations(monkeypatch):
    """The messages of each reply that the model was asked for."""
    seen = []
    stream_chat = LLM.stream_chat

    def record(llm, messages, params):
        stream = stream_chat(llm, messages, params)
        seen.append([(message["role"], message["content"]) for message in messages])
        return stream

    monkeypatch.setattr(LLM, "stream_chat", record)
    return seen


def test_generate_prints_the_models_words_and_nothing_else(smol_135m):
    process = start("generate", smol_135m, COUNT, "--temperature=0", "--stop", " red")
    assert process.communicate() == (b" green blue\n", b"")
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        ("{} 'a\né'", ""),
        ("--model {} 'a\né'", ""),
        ("{} --prompt 'a\né'", ""),
        ("{}", "a\né\n"),
        ("{} -", "\ufeffa\r\né\r\n"),
    ],
)
def test_generate_gives_what_the_python_api_gives(ebbtide, model, tiny_llama, arguments, stdin):
    params = SamplingParams(max_tokens=12, top_k=50, frequency_penalty=1, seed=5, ignore_eos=True)
    with LLM(tiny_llama) as llm:
        expected = llm.generate("a\né", params, use_tqdm=False)[0].outputs[0].text
    flags = "--max-tokens 12 --top_k 50 --frequency-penalty 1 --seed 5 --ignore-eos"
    status, output, _ = ebbtide(f"generate {arguments.format(model)} {flags}", stdin.encode())
    assert (status, output) == (0, expected + "\n")


def test_chat_keeps_thinking_apart_from_the_answer_and_the_history(ebbtide, model, conversations):
    template = shlex.quote(CHAT_TEMPLATE + "<think>")
    line = f"chat {model} --chat-template {template} --max-tokens 8 --temperature 0 --ignore-eos"
    status, output, remarks = ebbtide(line, b"One\nTwo\n")
    assert (status, output, remarks.count("[thinking: ")) == (0, "\n\n", 2)
    assert conversations[-1][1] == ("assistant", "")


def test_generate_says_when_its_own_limit_cut_the_text(ebbtide, model):
    assert "--max-tokens" in ebbtide(f"generate {model} a --ignore-eos")[2]


def test_generate_refuses_a_prompt_that_is_too_long(ebbtide, model):
    status, output, error = ebbtide(f"generate {model} --max-model-len 32", b"~" * 40)
    assert (status, output) == (1, "")
    assert "40" in error.splitlines()[-1]


def test_chat_keeps_the_history_until_it_is_cleared(ebbtide, model, conversations):
    line = f"chat {model} --system-prompt S --max-tokens 3"
    status, output, _ = ebbtide(line, b"one\n\ntwo\n/clear\nthree\n/exit\nfour\n")
    first, second, third = conversations
    reply = second[2][1]
    assert first == [("system", "S"), ("user", "one")]
    assert second == [*first, ("assistant", reply), ("user", "two")]
    assert third == [("system", "S"), ("user", "three")]
    assert output.startswith(reply + "\n")
    assert status == 0


def test_chat_forgets_the_oldest_turns_when_the_context_fills(ebbtide, model, conversations):
    messages = [f"message {number}" for number in range(12)]
    line = f"chat {model} --system-prompt S --max-tokens 4 --max-model-len 160"
    status, _, error = ebbtide(line, "\n".join(messages).encode())
    assert status == 0
    assert "the context is full" in error
    system, *turns = conversations[-1]
    asked = [content for _, content in turns[::2]]
    assert system == ("system", "S")
    assert 1 < len(asked) < len(messages)
    assert asked == messages[-len(asked) :]


def test_chat_goes_on_unharmed_after_a_message_that_is_too_long(ebbtide, model, conversations):
    line = f"chat {model} --max-tokens 2 --max-model-len 160"
    status, _, error = ebbtide(line, b"one\n" + b"~" * 200 + b"\ntwo\n")
    assert [content for _, content in conversations[-1][::2]] == ["one", "two"]
    assert "160" in error
    assert status == 1


def test_chat_reports_a_missing_template_before_any_message(ebbtide, tiny_llama, tmp_path):
    folder = copy_checkpoint(tiny_llama, tmp_path / "plain")
    edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    status, _, error = ebbtide(f"chat '{folder}'")
    assert status == 1
    assert "template" in error.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_reads_messages_as_windows_saves_them(ebbtide, model, conversations, encoding):
    ebbtide(f"chat {model} --max-tokens 1", "naïve\r\n上\r\nlast".encode(encoding))
    assert [messages[-1][1] for messages in conversations] == ["naïve", "上", "last"]


def test_chat_answers_a_program_that_waits_for_each_reply(smol_135m):
    with start("chat", smol_135m, "--temperature=0", "--max-tokens=12") as process:
        process.stdin.write(b"What is the capital of France?\n")
        process.stdin.flush()
        assert b"Paris" in process.stdout.readline()
    assert process.returncode == 0


def test_chat_takes_vllms_short_flag_for_one_message(ebbtide, model, conversations):
    assert ebbtide(f"chat {model} --max-tokens 1 -q one")[0] == 0
    assert conversations == [[("user", "one")]]


def test_chats_short_flag_is_also_the_format(ebbtide, model, conversations, monkeypatch):
    formats, load = [], LLM.from_settings
    monkeypatch.setattr(
        LLM, "from_settings", lambda given: formats.append(given.model.quantization) or load(given)
    )
    assert ebbtide(f"chat {model} --max-tokens 1 -q int8", b"one\n")[0] == 0
    assert ebbtide(f"chat {model} --max-tokens 1 -q INT8 -q two")[0] == 0
    assert ebbtide(f"chat {model} --max-tokens 1 --quick int8")[0] == 0
    assert formats == ["int8", "int8", None]
    assert [text for [(_, text)] in conversations] == ["one", "two", "int8"]


def test_a_closed_standard_input_reads_as_empty(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)
    assert main(["chat", str(tiny_llama)]) == 0
    assert main(["generate", str(tiny_llama), "-"]) == 2
    assert "the prompt is empty" in capsys.readouterr().err


def test_a_model_cannot_drive_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    ReplyPrinter().print(Delta("a\x1b[2J\r\tb\n", "", None) for _ in range(1))
    assert capsys.readouterr().out == "a\ufffd[2J\ufffd\tb\n\n"
