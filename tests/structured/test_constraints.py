"""A model with random weights knows no format, so whatever is valid here is the grammar's doing."""

import json
import re
import time
from types import SimpleNamespace

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from ebbtide import LLM, InvalidRequestError, SamplingParams, SettingsError
from ebbtide.config.engine import EngineSettings
from ebbtide.request import BeamSpec, Grammar
from ebbtide.sampling_params import GuidedDecodingParams, StructuredOutputsParams, Thinking
from ebbtide.scheduler import grammars, masks
from ebbtide.serving.inputs.processor import RequestInput
from ebbtide.structured import compiler as compiling
from ebbtide.structured.compiler import Compiler
from tests.checkpoints import END_TOKEN, SPECIAL_TOKENS, TOKENIZER_SIZE, write_checkpoint
from tests.structured.schemas import FLAG, SCHEMAS, Owner, array, record
from tests.structured.walks import Walker

SQL = """
    root ::= "SELECT " column " from " table

    column ::= "col_1" | "col_2"
    table ::= "t" [0-9]{1,2}
"""
SUMS = """\ufeff?start: sum\r
sum: NUMBER | "(" sum "+" NUMBER ")"  // %json in a comment\r
NUMBER: /[1-9]/\r
"""
TAGGED = {
    "structures": [{"begin": "<f=a>", "schema": FLAG, "end": "</f>"}],
    "triggers": ["<f="],
}


def choices(llm, constraint, prompt="Hello", **fields):
    fields = {"n": 4, "seed": 1, "max_tokens": 200, **fields}
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **fields)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def texts(llm, constraint, **fields):
    outputs = choices(llm, constraint, **fields)
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


def token(llm, text):
    [token_id] = llm.get_tokenizer().encode(text, add_special_tokens=False)
    return token_id


def test_sampled_generations_match_their_schemas(llm):
    for schema in SCHEMAS:
        outputs = choices(llm, {"json": schema}, n=10, max_tokens=300)
        ended = [output.text for output in outputs if output.finish_reason == "stop"]
        assert len(ended) >= 7, (schema, [output.text for output in outputs])
        assert len(set(ended)) > 1
        for text in ended:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{2}/\w[é-ë]\.com\n$"}, r"[0-9]{2}/\w[é-ë]\.com\n"),
        ({"regex": ""}, ""),
        ({"choice": ["a", "a b", "", 'é"\\\n\x7f', "🙂"]}, 'a|a b||é"\\\\\n\x7f|🙂'),
        ({"choice": [f"c{n}" for n in range(5000)]}, r"c\d{1,4}"),
        ({"choice": ["<|im_end|>"]}, re.escape("<|im_end|>")),
        ({"grammar": SQL}, r"SELECT col_[12] from t\d\d?"),
        ({"grammar": 'root ::= word "a"\nword ::= [ab]{1,3}'}, "[ab]{1,3}a"),
        ({"grammar": 'root ::= "a" | "(" root ")"'}, r"\(*a\)*"),
        ({"grammar": SUMS}, r"\(*[1-9](\+[1-9]\))*"),
        ({"grammar": 'start: <|im_start|> "%json" x\nx: %json {"enum": [1]}'}, "%json1"),
        ({"json": json.dumps(record(a=FLAG)), "disable_any_whitespace": True}, r'{"a":\w+}'),
        ({"json": record(a=FLAG), "whitespace_pattern": "\t"}, r'{\t?"a"\t?:\t?\w+\t?}'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_kind_of_constraint_holds(llm, constraint, pattern):
    for text in texts(llm, constraint, n=8):
        assert re.fullmatch(pattern, text), text


def test_a_json_object_is_an_object(llm):
    closers = {token(llm, '"'): 4, token(llm, "}"): 3, token(llm, "]"): 3}
    for text in texts(llm, {"json_object": True}, logit_bias=closers, max_tokens=500):
        assert isinstance(json.loads(text), dict)


def test_a_structural_tag_holds_what_follows_its_trigger(llm):
    biases = {token(llm, letter): 30 for letter in "<f="}
    outputs = choices(llm, {"structural_tag": json.dumps(TAGGED)}, logit_bias=biases)
    calls = re.findall("<f=(.{11})", " ".join(o.text + "#" * 11 for o in outputs), re.DOTALL)
    whole = [call for call in calls if "#" not in call]
    assert whole
    assert all(re.match(r"a>\s*(true|false)\s*</f", call) for call in whole), whole


def test_a_pydantic_class_and_the_older_names_are_taken(llm):
    guided = GuidedDecodingParams(json=Owner, backend="outlines")
    [output] = llm.generate("Hello", SamplingParams(guided_decoding=guided, max_tokens=300, seed=0))
    assert Owner.model_validate_json(output.outputs[0].text).pet.kind in ("cat", "dog")


@pytest.mark.parametrize("favoured", [" ", "\n", " \n", "\n\t"])
def test_a_model_that_loves_whitespace_still_ends(llm, favoured):
    biases = {token(llm, character): 20 for character in favoured}
    for text in texts(llm, {"json": record(answer=FLAG)}, logit_bias=biases, max_tokens=64):
        assert json.loads(text)["answer"] in (True, False)
        assert re.search(r"\s", text)


def test_keys_that_a_schema_does_not_list_come_only_if_it_asks_for_them(llm):
    def has_more_keys(schema, **options):
        outputs = choices(llm, {"json": schema, **options}, logit_bias={token(llm, ","): 30})
        return all("," in output.text for output in outputs)

    shared = {"allOf": [record(a=FLAG), {"type": "object"}]}
    assert not has_more_keys(record(a=FLAG))
    assert has_more_keys(record(a=FLAG) | {"additionalProperties": FLAG})
    assert has_more_keys(shared)
    assert not has_more_keys(shared, disable_additional_properties=True)


def test_the_grammar_wins_over_settings_that_contradict_it(llm):
    a, b, z = (token(llm, letter) for letter in "abz")
    for fields in (
        {"top_k": 1},
        {"top_p": 1e-6, "min_p": 1.0},
        {"logit_bias": {z: 100, END_TOKEN: 100, a: -1e20, b: -1e20}},
        {"allowed_token_ids": [z]},
        {"bad_words": ["a", "b"]},
        {"min_tokens": 50},
        {"ignore_eos": True},
        {"stop_token_ids": [z], "repetition_penalty": 2},
    ):
        assert all(re.fullmatch("[ab]{3}", t) for t in texts(llm, {"regex": "[ab]{3}"}, **fields))


def test_settings_hold_where_the_grammar_leaves_a_way(llm):
    a, b = token(llm, "a"), token(llm, "b")
    free, eager = {"regex": "[ab]{2,9}"}, {END_TOKEN: 100}
    assert set("".join(texts(llm, free, bad_words=["a"]))) == {"b"}
    assert set("".join(texts(llm, free, allowed_token_ids=[a, END_TOKEN]))) == {"a"}
    assert set(map(len, texts(llm, free, logit_bias=eager))) == {2}
    assert set(map(len, texts(llm, free, logit_bias=eager, min_tokens=5))) == {5}
    assert set(map(len, texts(llm, free, logit_bias=eager, ignore_eos=True))) == {9}
    # A stop token waits until the text is complete, and a stop string does not.
    assert set(texts(llm, free, logit_bias={b: 100}, stop_token_ids=[b])) == {"aa"}
    assert set(texts(llm, {"choice": ["one two"]}, stop=" ")) == {"one"}


def test_logprobs_are_those_without_the_grammar(llm):
    [held] = choices(llm, {"choice": ["q"]}, n=1, logprobs=3, max_tokens=1)
    [free] = llm.generate("Hello", SamplingParams(logprobs=3, max_tokens=1, temperature=0))
    assert held.text == "q"
    assert free.outputs[0].logprobs[0].items() <= held.logprobs[0].items()


@pytest.mark.parametrize("start", ["(", "(["])
def test_a_grammar_begins_when_the_thinking_ends(llm, start):
    # " the" begins as " th" does and would run past it, and the end token would come too soon.
    biases = {token(llm, " th"): 5, token(llm, " the"): 6, END_TOKEN: 6, token(llm, "("): 1}
    thought = re.escape(start) + "((?! th).)* th"
    for is_open, pattern in ((True, "((?! th).)* th"), (False, f"({thought})?")):
        constraint = {"choice": ["yes", "(no"], "thinking": Thinking(start, " th", is_open)}
        found = texts(llm, constraint, n=16, logit_bias=biases, max_tokens=800)
        assert all(re.fullmatch(pattern + r"(yes|\(no)", text, re.DOTALL) for text in found), found
        assert any(" th" in text for text in found)
        assert is_open or any(" th" not in text for text in found)


def test_a_grammar_that_blows_up_fails_only_its_request(llm):
    # After its first letter, every further one can be read in ever more ways.
    ambiguous = StructuredOutputsParams(grammar='start: "x" s "y"\ns: s s s | s s | "a"')
    only_a = {token(llm, "a"): 100}
    params = [
        SamplingParams(structured_outputs=ambiguous, logit_bias=only_a, max_tokens=900),
        SamplingParams(structured_outputs=ambiguous, logit_bias={token(llm, "y"): 100}),
        SamplingParams(max_tokens=300, ignore_eos=True),
    ]
    failed, short, plain = (each.outputs[0] for each in llm.generate(["Hi"] * 3, params))
    assert (failed.finish_reason, failed.text[:3]) == ("error", "xaa")
    assert failed.stop_reason.startswith("the grammar cannot be followed")
    assert (short.finish_reason, short.text) == ("stop", "xay")
    assert len(plain.token_ids) == 300


def test_a_slow_machine_fails_no_ordinary_grammar(padded_llama, monkeypatch):
    slow_clock = SimpleNamespace(
        thread_time=lambda: 2000 * time.thread_time(), perf_counter=time.perf_counter
    )
    for module in (compiling, grammars, masks):
        monkeypatch.setattr(module, "time", slow_clock)
    with LLM(padded_llama) as llm:
        outputs = choices(llm, {"grammar": "start: /[a-z ]/+"}, ignore_eos=True, max_tokens=50)
    assert {output.finish_reason for output in outputs} == {"length"}


def test_an_automaton_that_is_full_is_begun_anew(llm, monkeypatch):
    def run(last_letter):
        # Nearly every letter that is read leads to a state that has not been seen.
        regex = f"[ab]*a[ab]{{20}}{last_letter}"
        return [
            o.text for o in choices(llm, {"regex": regex}, n=8, max_tokens=80, bad_words=["c", "d"])
        ]

    expected = run("c")
    compiled = []
    compile_grammar = Compiler.compile
    monkeypatch.setattr(Grammar, "most_lexer_states", 400)
    monkeypatch.setattr(
        Compiler, "compile", lambda *given: compiled.append(1) or compile_grammar(*given)
    )
    assert run("d") == expected
    assert len(compiled) > 1


def nested(depth):
    schema = FLAG
    for _ in range(depth):
        schema = array(schema)
    return schema


def doubling(depth):
    """Each level has two copies of the next."""
    levels = {f"d{depth}": {}}
    for level in range(depth):
        below = {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}, {"type": "object"}]}
        levels[f"d{level}"] = record(a=below, b=below)
    return {"$defs": levels, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("constraint", "complaint"),
    [
        ({"json": {"type": "banana"}}, "banana"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": array(FLAG, 3, 3) | {"uniqueItems": True}}, "uniqueItems"),
        ({"json": {"pattern": r"(a)\1"}}, "back-reference"),
        ({"json": {"pattern": "a", "minLength": 50_000}}, "minLength is 50,000"),
        ({"regex": "a{50000}"}, "50000 repetitions"),
        ({"grammar": 'start: "a" | "b" NONE\nNONE: /c/ & /d/'}, "'b', which nothing can follow"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "Use anyOf"),
        ({"json": {"$ref": "#"}}, "cannot be used"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"enum": [{1, 2}]}}, "holds a set"),
        ({"json": doubling(25)}, "takes more than .* to compile"),
        ({"json": nested(70)}, "too deeply"),
        ({"json": nested(5000)}, "too deeply"),
        ({"json": {"description": "x" * 2**20}}, "the limit is 1,048,576"),
        ({"json": {}, "regex": "a"}, "json and regex"),
        ({"json_object": False}, "it has none"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choice": []}, "at least one"),
        ({"grammar": "start: start"}, "no text can match"),
        ({"grammar": "start: <|absent|>"}, "unknown special token"),
        ({"grammar": "root ::= other"}, "as GBNF"),
        ({"grammar": "start: " + "(" * 10_000}, "cannot be used"),
        ({"structural_tag": "{}"}, "needs triggers"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_bad_constraint_is_refused_in_one_line(llm, constraint, complaint):
    with pytest.raises(InvalidRequestError, match=complaint) as refused:
        choices(llm, constraint)
    assert "\n" not in str(refused.value)
    assert len(str(refused.value)) < 400


def test_the_engines_options_have_vllms_names():
    def text_settings(**keywords):
        return EngineSettings.from_keywords("any", **keywords).text

    config = '{"backend": "xgrammar", "reasoning_parser": "qwen3", "enable_in_reasoning": true}'
    settings = text_settings(structured_outputs_config=config, guided_decoding_backend="outlines")
    assert settings.reasoning_parser == "qwen3"
    assert settings.structured_outputs.enable_in_reasoning
    for key in ("backend", "reasoning_parser", "disable_any_whitespace", "colour"):
        with pytest.raises(SettingsError, match="structured_outputs_config"):
            text_settings(structured_outputs_config={key: "banana"})


def test_beams_refuse_a_grammar_by_name(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
    with pytest.raises(InvalidRequestError, match="structured_outputs cannot be used with beam"):
        llm._model.inputs.process([RequestInput("Hi", params, BeamSpec(2, 1.0))], lambda: 1)


def test_a_sentencepiece_vocabulary_and_the_engines_options_work(tmp_path):
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "▁a", "{", "▁{", '"', '{"', "é", "true"]
    pieces += [f"x{n}" for n in range(TOKENIZER_SIZE - len(pieces))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(write_checkpoint(tmp_path) / "tokenizer.json"))

    config = {"backend": "guidance", "disable_any_whitespace": True}
    with LLM(tmp_path, max_num_seqs=16, structured_outputs_config=config) as llm:
        outputs = choices(llm, {"choice": [" a é🙂"]}, n=16)
        assert {output.text for output in outputs} == {" a é🙂"}
        assert len({tuple(output.token_ids) for output in outputs}) > 2
        assert set(texts(llm, {"json": record(a={"const": True})})) == {'{"a":true}'}


def test_a_set_has_distinct_items_whatever_the_model_likes(llm):
    schema = record(tags=array({"type": "string"}, 4, 6) | {"uniqueItems": True})
    biases = {token(llm, '"'): 50, token(llm, "a"): 40, token(llm, ","): 30}
    for text in texts(llm, {"json": schema}, logit_bias=biases):
        jsonschema.validate(json.loads(text), schema)


def test_a_long_string_is_followed_to_its_max_length(llm):
    schema = {"type": "string", "maxLength": 20_000}
    walker = Walker(schema)
    assert walker.takes(json.dumps("é" * 20_000, ensure_ascii=False))
    assert not walker.takes(json.dumps("é" * 20_001, ensure_ascii=False))
    schema = {"type": "string", "minLength": 300, "maxLength": 3001}
    for text in texts(llm, {"json": schema}, n=1, logit_bias={token(llm, '"'): 50}, max_tokens=400):
        assert len(json.loads(text)) >= 300
