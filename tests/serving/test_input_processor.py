"""Checks of a request against a model's limits. No engine runs here."""

import numpy as np
import pytest
import tokenizers

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.engine import EngineSettings
from ebbtide.request import MAX_BEAM_WIDTH, BeamSpec, ModelLimits
from ebbtide.sampling_params import SamplingParams
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.processor import InputProcessor, RequestInput
from ebbtide.tokenizer.tokenizer import load_tokenizer
from ebbtide.types.errors import InvalidRequestError, ModelLoadError
from ebbtide.weights.files import locate_model
from tests.checkpoints import END_TOKEN, TOKENIZER_SIZE, write_checkpoint

LIMITS = ModelLimits(max_model_len=64, vocab_size=320, max_num_seqs=4, max_logprobs=5)


def make_processor(folder, limits=LIMITS, **keywords):
    settings = EngineSettings.from_keywords(model=str(folder), **keywords)
    files = locate_model(settings.model, with_weights=False)
    return InputProcessor(load_tokenizer(files, settings), files, limits, settings)


@pytest.fixture(scope="module")
def processor(tiny_llama):
    return make_processor(tiny_llama)


def build(processor, prompt="Hello", beam=None, **fields):
    [state] = processor.process([RequestInput(prompt, SamplingParams(**fields), beam)], lambda: 1)
    return state.request


@pytest.mark.parametrize(
    "prompt",
    [[5, 6], (5, 6), np.array([5, 6]), [np.int64(5), 6], {"prompt_token_ids": range(5, 7)}],
)
def test_token_ids_may_come_in_any_sequence(processor, prompt):
    token_ids = processor.prompts.encode(prompt).token_ids
    assert (token_ids.dtype, token_ids.tolist()) == (np.int32, [5, 6])


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([320], "id 320.*0 to 319"),
        ([3, -1], "id -1"),
        ([2**32 + 3], "out of range"),
        ([10**5000], "out of range"),
        ([1.0], "integer"),
        ([True], "integer"),
        ([[1]], "integer"),
        ([3] * 65, "65 tokens.* 64 tokens"),
        ("0" * 65, "65 tokens.* 64 tokens"),
        (None, "must be a string"),
        (b"bytes", "must be a string"),
        ({}, "prompt_token_ids"),
        ({"prompt": 3}, "must be a string"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "multi_modal_data"),
        ({"prompt": "a", "cache_salt": ""}, "cache_salt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_prompt_is_refused(processor, prompt, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        build(processor, prompt)


def test_only_a_model_with_recurrent_state_is_told_where_a_chat_will_be_left(processor, tmp_path):
    folder = write_checkpoint(tmp_path, weights=False)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = tokenizers.normalizers.NFC()  # as Qwen's, so its bytes are not the text's
    backend.save(str(folder / "tokenizer.json"))
    hybrid = make_processor(folder, ModelLimits(2**14, 320, 4, 5, keeps_checkpoints=True))
    system = {"role": "system", "content": "e\u0301 the 日本 " * 700}
    messages = [system, {"role": "user", "content": "Is the cat red? e\u0301"}]
    chat = Chat(messages, ChatOptions())
    request = build(hybrid, chat)
    start = f"<|im_start|>system\n{system['content']}<|im_end|>\n<|im_start|>user\n"
    length = len(request.prompt_token_ids)
    # The token before each place is left out, since it may merge with what follows.
    assert request.checkpoints == (len(backend.encode(start).ids) - 1, length - 2)
    cut = build(hybrid, chat, truncate_prompt_tokens=100)
    assert cut.checkpoints == tuple(each - (length - 100) for each in request.checkpoints)
    assert build(hybrid, chat, truncate_prompt_tokens=15).checkpoints == (13,)
    huge = Chat([system | {"content": system["content"] * 20}, messages[1]], ChatOptions())
    assert build(hybrid, huge, truncate_prompt_tokens=100).checkpoints == cut.checkpoints
    assert build(processor, chat, truncate_prompt_tokens=15).checkpoints == ()
    assert build(hybrid, start).checkpoints == ()


def test_a_template_that_refuses_the_next_turn_costs_only_its_checkpoint(tiny_llama):
    hybrid = make_processor(tiny_llama, ModelLimits(64, 320, 4, 5, keeps_checkpoints=True))
    template = "0123456789{{ raise_exception('one') if messages[1] else messages[0].content }}"
    chat = Chat([{"role": "user", "content": "Hello"}], ChatOptions(template))
    assert build(hybrid, chat).checkpoints == (9,)


def test_huge_text_is_refused_or_truncated_without_tokenizing_it_all(processor, monkeypatch):
    encode, lengths = processor.tokenizer.encode, []
    encode_end = processor.tokenizer.encode_end

    def record(text, *rest):
        lengths.append(len(text))
        return encode_end(text, *rest)

    monkeypatch.setattr(processor.tokenizer, "encode_end", record)
    text = " the red cat" * 1_000_000 + " is blue"
    with pytest.raises(InvalidRequestError, match=r"12,000,008 characters, about 3,00.* 64 tokens"):
        processor.prompts.encode(text)
    kept = processor.prompts.encode(text, truncate_prompt_tokens=3).token_ids
    assert kept.tolist() == encode(" cat is blue")
    assert 0 < sum(lengths) < len(text) / 50


def test_truncation_keeps_the_end(processor):
    token_ids = list(range(100))
    assert processor.prompts.encode(token_ids, True, -1).token_ids.tolist() == token_ids[-64:]
    with pytest.raises(InvalidRequestError, match="truncate_prompt_tokens"):
        processor.prompts.encode(token_ids, True, 65)


@pytest.mark.parametrize(("max_tokens", "kept"), [(0, 64), (10, 54), (None, 63), (64, 63)])
def test_truncating_to_fit_leaves_room_for_the_output(processor, max_tokens, kept):
    assert len(processor.prompts.encode("0" * 100, True, -1, max_tokens).token_ids) == kept


def test_unspaced_special_tokens_are_refused_only_where_the_decoder_spaces_them(
    processor, tmp_path
):
    unspaced = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    build(processor, **unspaced)
    path = str(write_checkpoint(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.save(path)
    with pytest.raises(InvalidRequestError, match="spaces_between_special_tokens"):
        build(make_processor(tmp_path), **unspaced)


def test_output_that_would_pass_the_context_is_clipped(processor):
    clipped = build(processor, [3] * 60, max_tokens=10, min_tokens=8).params
    assert (clipped.max_tokens, clipped.min_tokens) == (4, 4)
    assert build(processor, [3] * 60, max_tokens=None).params.max_tokens == 4
    with pytest.raises(InvalidRequestError, match="no room"):
        build(processor, [3] * 64)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 6},
        {"prompt_logprobs": -1},
        {"stop_token_ids": [320]},
        {"logit_bias": {320: 1}},
        {"allowed_token_ids": [3, 320]},
        {"allowed_token_ids": [TOKENIZER_SIZE]},
        {"allowed_token_ids": [END_TOKEN], "min_tokens": 1},
    ],
)
def test_setting_beyond_the_model_is_refused_by_name(processor, fields):
    with pytest.raises(InvalidRequestError) as caught:
        build(processor, **fields)
    assert caught.value.param == next(iter(fields))


@pytest.mark.parametrize(
    ("width", "fields", "name"),
    [
        (MAX_BEAM_WIDTH + 1, {}, "beam_width"),
        (2, {"n": 3}, "n"),
        (2, {"repetition_penalty": 1.2}, "repetition_penalty"),
        (2, {"bad_words": ["a"]}, "bad_words"),
    ],
)
def test_what_a_beam_search_cannot_honour_is_refused(processor, width, fields, name):
    with pytest.raises(InvalidRequestError) as caught:
        build(processor, beam=BeamSpec(width, 1.0), **fields)
    assert caught.value.param == name


def test_the_callers_params_are_left_alone(processor):
    params = SamplingParams(max_tokens=None, bad_words=["red"], temperature=1e-9)
    before = params.clone()
    processor.process([RequestInput("a", params)], lambda: 1)
    assert params == before


def test_end_tokens_are_the_configs_and_the_tokenizers(tmp_path):
    write_checkpoint(tmp_path, eos_token_id=7, generation_config={"eos_token_id": [8, 9]})
    processor = make_processor(tmp_path)
    assert build(processor).eos_token_ids == (END_TOKEN, 7, 8, 9)
    assert build(processor, ignore_eos=True).eos_token_ids == ()


def test_generation_config_fills_in_what_is_not_given(tmp_path):
    config = {"temperature": 0.3, "top_p": 0.8, "max_new_tokens": 9, "repetition_penalty": 1.1}
    processor = make_processor(write_checkpoint(tmp_path, generation_config=config))
    params = processor.sampling_params(temperature=None, top_p=0.5, max_tokens=None)
    assert (params.temperature, params.top_p, params.max_tokens) == (0.3, 0.5, 9)
    assert processor.sampling_params(max_tokens=20).max_tokens == 20
    beams = processor.process([RequestInput("a", params, BeamSpec(2, 1.0))], lambda: 1)[0].request
    assert beams.params.repetition_penalty == 1
    assert make_processor(tmp_path, generation_config="vllm").sampling_params() == SamplingParams()
    capped = make_processor(tmp_path, override_generation_config={"max_new_tokens": 5})
    assert capped.sampling_params(max_tokens=20).max_tokens == 5


def test_missing_tokenizer_says_what_to_do_and_another_can_be_named(tmp_path, tiny_llama):
    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    with pytest.raises(ModelLoadError, match="--tokenizer"):
        make_processor(tmp_path)
    assert len(make_processor(tmp_path, tokenizer=str(tiny_llama)).tokenizer) == TOKENIZER_SIZE
