"""The patterns of vLLM's example scripts, with `vllm` changed to `ebbtide` in their imports."""

import asyncio
import dataclasses

import pytest

from ebbtide import LLM, EngineArgs, InvalidRequestError, LLMEngine, SamplingParams, SettingsError
from ebbtide.engine.arg_utils import AsyncEngineArgs
from ebbtide.engine.async_llm_engine import AsyncLLMEngine
from ebbtide.lora.request import LoRARequest
from ebbtide.sampling_params import RequestOutputKind
from ebbtide.utils import FlexibleArgumentParser, random_uuid
from ebbtide.utils.print_utils import print_embeddings
from ebbtide.v1.engine.async_llm import AsyncLLM
from tests.adapters import write_adapter
from tests.pooling_models import write_embedder

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with LLM(tiny_llama) as llm:
        return llm.generate("Hello", GREEDY, use_tqdm=False)[0].outputs[0].text


def test_a_scripts_flags_become_the_keywords_of_llm(tiny_llama, expected, caplog):
    parser = FlexibleArgumentParser(description="basic")
    group = parser.add_argument_group("engine")
    EngineArgs.add_cli_args(group)
    group.set_defaults(model=str(tiny_llama))
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--preset", default="the script's own")
    words = "--max_tokens 12 --max_model_len=128 --enable-prefix-caching=False --hf-overrides.a 1"
    args = vars(parser.parse_args(words.split()))
    assert (args.pop("preset"), args.pop("hf_overrides")) == ("the script's own", {"a": 1})
    max_tokens = args.pop("max_tokens")
    with LLM(**args) as llm:
        assert (llm.max_model_len, llm.settings["enable_prefix_caching"]) == (128, False)
        params = llm.get_default_sampling_params()
        params.max_tokens, params.temperature, params.ignore_eos = max_tokens, 0, True
        assert llm.generate(["Hello"], params)[0].outputs[0].text == expected
        first, second = llm.chat([[{"role": "user", "content": "Hello"}]] * 2, params)
        assert first.outputs[0].text == second.outputs[0].text != ""
    assert "no effect" not in caplog.text


def test_the_parser_is_still_argparses(capsys):
    parser = FlexibleArgumentParser()
    parser.add_argument("--my_flag")
    parser.add_subparsers(dest="command").add_parser("run").add_argument("--num-runs", type=int)
    args, rest = parser.parse_known_args(["--my_flag", "a", "run", "--num_runs", "2", "--other"])
    assert (vars(args), rest) == ({"my_flag": "a", "command": "run", "num_runs": 2}, ["--other"])
    with pytest.raises(SystemExit):
        parser.parse_args(["--other"])
    assert "unrecognized arguments" in capsys.readouterr().err


def test_engine_args_work_as_a_dataclass():
    args = dataclasses.replace(EngineArgs(model="a/b", max_num_seqs=2), seed=1)
    args.max_model_len = 64
    given = {"model": "a/b", "max_num_seqs": 2, "seed": 1, "max_model_len": 64}
    assert dataclasses.asdict(args) == given
    assert {field.name for field in dataclasses.fields(EngineArgs)} > given.keys()
    with pytest.raises(SettingsError, match="did you mean max_num_seqs"):
        EngineArgs(model="a/b", max_num_seq=2)


def test_an_embedding_script(tmp_path, capsys):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(write_embedder(tmp_path)), runner="pooling", enforce_eager=True)
    with LLM(**vars(parser.parse_args([]))) as llm:
        [output] = llm.embed(["the tide"])
    print_embeddings(output.outputs.embedding)
    assert capsys.readouterr().out.endswith(f"{output.outputs.embedding[3]}, ...] (size=64)\n")


def test_a_script_that_adds_requests_and_steps(long_llama, tmp_path):
    adapter = LoRARequest("one", 1, str(write_adapter(tmp_path, long_llama)))
    args = EngineArgs(model=long_llama, enable_lora=True, max_loras=1, max_cpu_loras=2)
    with LLMEngine.from_engine_args(args) as engine:
        engine.add_request("endless", "Hello", SamplingParams(max_tokens=30_000, ignore_eos=True))
        with pytest.raises(InvalidRequestError, match="still open"):
            engine.add_request("endless", "Hello", GREEDY)
        waiting, texts = [("base", None), ("adapted", adapter)], {}
        while waiting or engine.has_unfinished_requests():
            if waiting:
                name, lora = waiting.pop()
                engine.add_request(name, "Hello", GREEDY, lora_request=lora)
            else:
                engine.abort_request(["endless"])
            texts |= {
                each.request_id: each.outputs[0].text for each in engine.step() if each.finished
            }
        assert engine.step() == []
        outputs = engine.generate(["Hello"] * 2, GREEDY, lora_request=[None, adapter])
    assert texts == {"base": outputs[0].outputs[0].text, "adapted": outputs[1].outputs[0].text}
    assert texts["base"] != texts["adapted"]


def test_a_streaming_script(tiny_llama, expected):
    async def stream():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_llama, enforce_eager=True))
        assert isinstance(engine, AsyncLLMEngine)
        params = GREEDY.clone()
        params.output_kind = RequestOutputKind.DELTA
        try:
            outputs = engine.generate(
                request_id=random_uuid(), prompt="Hello", sampling_params=params
            )
            return "".join([output.outputs[0].text async for output in outputs])
        finally:
            engine.shutdown()

    assert asyncio.run(stream()) == expected
