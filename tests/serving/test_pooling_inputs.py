"""The inputs of pooling models, against the tokenizers library's own pairs and truncation."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide import InvalidRequestError, PoolingParams
from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.text import TextSettings
from ebbtide.request import ModelLimits
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.pooling.options import PairOptions, PoolingOptions
from ebbtide.serving.pooling.processor import PoolingProcessor
from ebbtide.serving.tasks import check_task, only_model_for, tasks_of
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types import allowance
from ebbtide.types.errors import PromptTooLongError
from ebbtide.types.pooling import PoolingInfo

WORDS = ["tide", "ebb", "boat", "mud", "é", "query", "passage", "yes", "a", "0", ":"]
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "##s", *WORDS]
LONGEST = 16
EMBEDDER, RERANKER = {"embed": 8, "token_embed": 8}, {"classify": 1}
PROMPTS = {"query": "query: ", "passage": "passage: ", "boats": "boat "}
TEMPLATE = (
    "{{ instruction or 'mud' }} {% for message in messages if message.role != 'system' %}"
    "{{ message.content }} : {% endfor %}yes"
)
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} : {% endfor %}{{ last }}"
FRAMES = {
    "bert": tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
    "roberta": tokenizers.processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1)),
    "none": None,
}

texts = st.lists(st.sampled_from([*WORDS, "boats", "潮"]), min_size=1, max_size=24).map(" ".join)
sides = st.sampled_from(["left", "right"])


def library(frame="bert"):
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.post_processor = FRAMES[frame]
    return backend


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    ours = {}
    for frame in FRAMES:
        folder = tmp_path_factory.mktemp(frame)
        library(frame).save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        ours[frame] = Tokenizer(folder)

    def processor(widths=EMBEDDER, frame="bert", longest=LONGEST, **fields):
        info = PoolingInfo(widths=widths, num_token_types=2, **fields)
        limits = ModelLimits(longest, len(VOCABULARY), 8, 0, pooling=info)
        return PoolingProcessor(ours[frame], limits, TextSettings())

    return processor


def split(values, state):
    return [part.tolist() for part in np.split(values, state.lengths.cumsum()[:-1])]


def ids_of(processor, inputs, **options):
    state = processor.process(inputs, PoolingOptions(**options), 0, "input")
    return split(state.request.token_ids, state)


def pairs_of(processor, queries, documents, pairing=None, **options):
    options, pairing = PoolingOptions(**options), PairOptions(**pairing or {})
    return processor.process_pairs(queries, documents, options, pairing, int, ("query", "docs"))


def words_of(state):
    rows = split(state.request.token_ids, state)
    return [" ".join(VOCABULARY[token_id] for token_id in row) for row in rows]


@settings(max_examples=60)
@given(st.lists(texts, min_size=1, max_size=4), st.sampled_from(list(FRAMES)), sides, st.data())
def test_texts_are_cut_as_the_library_cuts_them(processor, inputs, frame, side, data):
    keep, reference = data.draw(st.integers(3, LONGEST)), library(frame)
    reference.enable_truncation(keep, direction=side)
    ours = ids_of(processor(frame=frame), inputs, truncate_prompt_tokens=keep, truncation_side=side)
    assert ours == [each.ids for each in reference.encode_batch(inputs)]


@settings(max_examples=100)
@given(texts, st.lists(texts, min_size=1, max_size=3), st.sampled_from(list(FRAMES)), sides)
def test_pairs_and_their_types_are_the_librarys(processor, query, documents, frame, side):
    reference = library(frame)
    reference.enable_truncation(LONGEST, direction=side)
    options = {"truncate_prompt_tokens": -1, "truncation_side": side}
    [state] = pairs_of(processor(RERANKER, frame), [query], documents, **options)
    expected = [reference.encode(query, document) for document in documents]
    assert split(state.request.token_ids, state) == [each.ids for each in expected]
    assert split(state.request.token_type_ids, state) == [each.type_ids for each in expected]


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_texts_among_short_ones_keep_their_places(processor, side):
    inputs = ["tide", "boat ebb " * 600 + "yes", "mud", "a " + "mud " * 20_000 + "0", "é"]
    reference = library()
    reference.enable_truncation(LONGEST, direction=side)
    with allowance.allowed(3 * 2**20):
        ours = ids_of(processor(), inputs, truncate_prompt_tokens=-1, truncation_side=side)
    assert ours == [each.ids for each in reference.encode_batch(inputs)]


def test_an_input_that_is_too_long_is_named_with_both_numbers(processor):
    assert len(ids_of(processor(), ["mud " * 14])[0]) == LONGEST
    for long in ("mud " * 15, [1, *[5] * 15, 2]):
        with pytest.raises(PromptTooLongError, match=r"input\[2\] has 17 tokens;.* 16 tokens"):
            ids_of(processor(), ["tide", [1, 5, 2], long])
    with pytest.raises(PromptTooLongError, match=r"docs\[1\] has 17 tokens with its query"):
        pairs_of(processor(RERANKER), ["tide ebb"], ["mud", "mud " * 12])


def test_prompts_come_from_the_checkpoint_and_outlast_a_cut(processor):
    model = processor(prompts=PROMPTS, default_prompt_name="boats", pools_prompt=False)
    for name, start in [(None, "boat"), ("query", "query :"), ("search_document", "passage :")]:
        state = model.process(["mud"], PoolingOptions(prompt_name=name), 0, "input")
        assert words_of(state) == [f"[CLS] {start} mud [SEP]"]
        assert state.request.prompt_length == 1 + len(start.split())
    cut = PoolingOptions(prompt_name="query", truncate_prompt_tokens=5, truncation_side="left")
    assert words_of(model.process(["mud ebb"], cut, 0, "input")) == ["[CLS] query : ebb [SEP]"]
    queries, documents = pairs_of(model, ["tide"], ["mud ebb"], {"max_tokens_per_doc": 1})
    assert words_of(queries) == ["[CLS] query : tide [SEP]"]
    assert words_of(documents) == ["[CLS] passage : mud [SEP]"]
    assert ids_of(processor(), ["mud"], prompt_name="query") == ids_of(processor(), ["mud"])


def test_a_limit_on_documents_also_cuts_them_to_fit_but_never_the_query(processor):
    model, query = processor(RERANKER), "tide " * 10
    [state] = pairs_of(model, [query], ["mud " * 9], {"max_tokens_per_doc": 4000})
    assert words_of(state) == [f"[CLS] {query}[SEP] mud mud mud [SEP]"]
    limits = {"max_tokens_per_doc": 2, "max_tokens_per_query": 1}
    [state] = pairs_of(model, [query], ["mud " * 9], limits)
    assert words_of(state) == ["[CLS] tide [SEP] mud mud [SEP]"]
    with pytest.raises(PromptTooLongError):
        pairs_of(model, [query * 2], ["mud"], {"max_tokens_per_doc": 4000})


def test_a_cut_keeps_the_end_of_a_score_template(processor):
    model = processor(RERANKER, pair_format="template", score_template=TEMPLATE)
    [state] = pairs_of(model, ["tide", "é"], ["ebb", "boat " * 20], truncate_prompt_tokens=8)
    assert words_of(state) == ["mud tide : ebb : yes", "mud é : boat boat boat : yes"]
    assert state.request.token_type_ids is None
    pairing = {"instruction": "query", "max_tokens_per_doc": 1}
    assert words_of(*pairs_of(model, ["tide"], ["ebb mud"], pairing)) == ["query tide : ebb : yes"]
    for query, document, limits in [("a", "a " * 20, {}), ("a " * 20, "a", pairing)]:
        with pytest.raises(PromptTooLongError):
            pairs_of(model, [query], [document], limits)


def test_messages_go_through_a_template_that_alone_adds_special_tokens(processor):
    chat = Chat([{"role": "user", "content": "tide"}], ChatOptions(TEMPLATE))
    state = processor().process([chat], PoolingOptions(), 0, "messages")
    assert words_of(state) == ["mud tide : yes"]
    long = Chat([{"role": "user", "content": "tide ebb boat"}], chat.options)
    state = processor().process([long], PoolingOptions(truncate_prompt_tokens=4), 0, "messages")
    assert words_of(state) == ["mud tide : yes"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chats = [chat, Chat([{"role": "user", "content": [image]}], chat.options)]
    with pytest.raises(InvalidRequestError, match=r"messages\[1\].*image"):
        processor().process(chats, PoolingOptions(), 0, "messages")


def test_a_checkpoint_may_put_every_text_through_its_template(processor):
    model = processor(texts_are_messages=True, prompts=PROMPTS, template_kwargs={"last": "yes"})
    options = PoolingOptions(prompt_name="boats", truncate_prompt_tokens=6)
    state = model.process(["tide", "ebb " * 9], options, 0, "input")
    assert words_of(state) == ["boat : tide : yes", "boat : ebb ebb : yes"]


@pytest.mark.parametrize("frame", ["bert", "none"])
def test_ids_that_may_be_another_vocabularys_need_a_word_from_the_caller(processor, frame):
    model = processor(frame=frame)
    with pytest.raises(InvalidRequestError, match="check_embedding_ctx_length=False"):
        ids_of(model, [[4, 5]], distrusts_token_ids=True)
    assert ids_of(model, [[4, 5]], distrusts_token_ids=True, add_special_tokens=False) == [[4, 5]]
    framed = ids_of(model, [[4, 5]], distrusts_token_ids=True, add_special_tokens=True)
    assert framed == [library(frame).encode("tide ebb").ids]
    assert ids_of(model, [np.array([4, 5]), {"prompt_token_ids": [6]}]) == [[4, 5], [6]]


@pytest.mark.parametrize(
    ("inputs", "options", "complaint"),
    [
        ([], {}, "input is empty"),
        (["a", []], {}, r"input\[1\] is empty"),
        (["a", [1, 99, 2]], {}, r"input\[1\] has token id 99"),
        (["a", 5], {}, r"input\[1\] must be a string or token ids"),
        (["a", "\ud800"], {}, r"input\[1\] has a lone surrogate"),
        ([{"prompt": "a", "multi_modal_data": {"image": 1}}], {}, "and nothing else"),
        (["a"], {"prompt_name": "ships"}, "takes query, document, passage, boats"),
        ([[4]], {"prompt_name": "query"}, "only before text"),
        (["a"], {"truncate_prompt_tokens": 17}, "longest input, 16"),
        (["a"], {"truncate_prompt_tokens": 2}, "special tokens and prompt alone are 2"),
        (["mud"] * 9, {"prompt_name": "query", "max_characters": 80}, "more than 80 characters"),
        (["a"], {"params": PoolingParams(dimensions=9)}, "at most 8"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(processor, inputs, options, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        ids_of(processor(prompts=PROMPTS), inputs, **options)


def test_a_repeated_query_counts_against_the_limit_on_text(processor):
    with pytest.raises(InvalidRequestError, match="more than 1,000 characters"):
        pairs_of(processor(RERANKER), [" " * 200], ["a"] * 9, max_characters=1000)
    with pytest.raises(InvalidRequestError, match="instruction is for a reranker with a template"):
        pairs_of(processor(RERANKER), ["a"], ["a"], {"instruction": "mud"})


def test_a_request_without_a_model_gets_the_one_that_was_made_for_its_task():
    class Model:
        def __init__(self, name, widths):
            self.name, self.tasks = name, tasks_of(widths and PoolingInfo(widths=widths))

    kinds = {"chat": None, "embedder": EMBEDDER, "reranker": RERANKER, "moods": {"classify": 3}}
    models = [Model(*each) for each in kinds.items()]
    for task, name in zip(("generate", "embed", "score", "classify"), kinds, strict=True):
        assert only_model_for(task, models).name == name
    assert only_model_for("score", models[:2]).name == "embedder"
    with pytest.raises(InvalidRequestError, match="Set it to 'embedder' or 'reranker' or 'moods'"):
        only_model_for("pooling", models)
    with pytest.raises(InvalidRequestError, match=r"no model that can embed.*'chat' \(generate\)"):
        only_model_for("embed", models[:1])
    with pytest.raises(InvalidRequestError, match="Set model to 'embedder' or 'reranker'"):
        check_task(models[3], "score", models)
