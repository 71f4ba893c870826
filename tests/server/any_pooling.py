"""The makers for the fields of the routes that embed, classify and score. See `any_request`."""

from ebbtide.server.pooling.requests import ClassifyRequest, RerankRequest
from ebbtide.server.pooling.translation import MAX_INPUTS, MAX_RANK_FIELDS
from tests.pooling_models import CLS, LONGEST, SEP, WIDTH

_SCORE_FIELDS = [("queries", "documents"), ("queries", "items")]
_SCORE_FIELDS += [("text_1", "text_2"), ("data_1", "data_2")]


def pooling_makers(maker, shape):
    """For a server that has the models "embedder" and "reranker"."""
    random, size = maker.random, maker.size

    def one_of(*values):
        return lambda: random.choice(values)

    def ids(room):
        return [CLS, *[5] * size(min(room // 2 + 1, 2 * LONGEST)), SEP]

    def inputs():
        return maker.many(random.choice([maker.text, maker.text, ids]), MAX_INPUTS)

    def document(room):
        return random.choice([maker.text(room), {"text": maker.text(room), "page": [1, {}]}])

    def query():
        return maker.text(2**20)

    def documents():
        return maker.many(document, MAX_INPUTS)

    models = ["embedder"] if issubclass(shape, ClassifyRequest) else ["embedder", "reranker"]
    return {
        **dict.fromkeys(("use_activation", "return_documents"), maker.flag),
        **dict.fromkeys(("query", "queries", "text_1", "data_1", "instruction"), query),
        **dict.fromkeys(("documents", "items", "text_2", "data_2"), documents),
        **dict.fromkeys(("prompt_name", "input_type"), one_of("query", "document")),
        **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), lambda: size(LONGEST)),
        "model": one_of("reranker") if shape is ClassifyRequest else one_of(*models),
        "input": inputs,
        "truncate_prompt_tokens": lambda: random.choice([-1, -1, size(LONGEST)]),
        "truncation_side": one_of("left", "right"),
        "dimensions": lambda: size(WIDTH),
        "encoding_format": one_of("float", "base64", "bytes", "bytes_only"),
        "embed_dtype": one_of("float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
        "endianness": one_of("native", "big", "little"),
        "task": one_of("embed", "token_embed", "token_embed"),
        "top_n": lambda: size(MAX_INPUTS),
        "rank_fields": lambda: ["text", *["page"] * size(MAX_RANK_FIELDS - 1)],
    }


def pooling_fields(random, shape, chosen):
    """Those that were chosen, with one set of inputs, and mostly with truncation."""
    chosen = chosen.intersection(shape.__struct_fields__) - {"input", "messages"}
    chosen -= {name for pair in _SCORE_FIELDS for name in pair}
    if issubclass(shape, ClassifyRequest):
        chosen |= {"input"} if random.random() < 0.9 else {"messages", "chat_template"}
    else:
        chosen |= (
            {"query", "documents"} if shape is RerankRequest else {*random.choice(_SCORE_FIELDS)}
        )
    if "task" in shape.__struct_fields__:
        chosen.add("task")
    return chosen | ({"truncate_prompt_tokens"} if random.random() < 0.7 else set())
