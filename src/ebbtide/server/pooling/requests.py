"""The shapes of request bodies. None is always "not given". Ranges are checked by `serving`."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from ebbtide.server.decoding import Body, Bytes, convert_fields, decode_fields
from ebbtide.server.openai.other_fields import check_other_fields
from ebbtide.server.openai.requests import MAX_REQUEST_ID_CHARACTERS
from ebbtide.types.checks import refusal
from ebbtide.types.pooling import PoolingTask

EncodingFormat: TypeAlias = Literal["float", "base64", "bytes", "bytes_only"]
EmbedDType: TypeAlias = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness: TypeAlias = Literal["native", "big", "little"]

_Message = dict[str, Any]
Inputs = Annotated[
    str | list[int | str | _Message | list[int | _Message]],
    Meta(description="Text, token ids or messages, or a list of those.", examples=["Low tide"]),
]
Conversations = Annotated[
    list[_Message | list[_Message]],
    Meta(description="A conversation, or a list of them, in place of `input`."),
]
Text = Annotated[
    str | dict[str, Any],
    Meta(description="Text, or an object with `text`.", examples=["When is low tide?"]),
]
Texts = Annotated[
    str | dict[str, Any] | list[str | dict[str, Any]],
    Meta(description="Text, an object with `text`, or a list of those.", examples=[["At noon."]]),
]

_OLDER_NAMES_OF_ACTIVATION = ("normalize", "softmax", "activation")  # in earlier vLLMs
# No prefix of a pooled input is cached, and no document is scored in chunks.
_WITHOUT_EFFECT = ("cache_salt", "max_chunks_per_doc")


class CommonFields(Struct, kw_only=True):
    model: str | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: int | None = None
    request_id: Annotated[str, Meta(max_length=MAX_REQUEST_ID_CHARACTERS)] | None = None


class ClassifyRequest(CommonFields, kw_only=True):
    """Takes either `input` or `messages`."""

    input: Inputs | None = None
    messages: Conversations | None = None
    input_type: str | None = None  # Cohere's and Voyage's name for `prompt_name`
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    """Takes either `input` or `messages`."""

    dimensions: int | None = None
    encoding_format: EncodingFormat | None = None
    embed_dtype: EmbedDType | None = None
    endianness: Endianness | None = None


class PoolRequest(EmbeddingRequest, kw_only=True):
    """Takes either `input` or `messages`."""

    task: PoolingTask | None = None


class PairFields(CommonFields, kw_only=True):
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    instruction: str | None = None


class ScoreRequest(PairFields, kw_only=True):
    """Takes `queries` with `documents` or `items`, `text_1` and `text_2`, or the `data_` pair."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class RerankRequest(PairFields, kw_only=True):
    query: Text
    documents: Texts
    top_n: Annotated[int, Meta(ge=0)] | None = None  # 0 is all
    return_documents: bool | None = None
    rank_fields: list[str] | None = None  # Cohere's: the keys that hold an object's text


AnyPoolingRequest: TypeAlias = ClassifyRequest | ScoreRequest | RerankRequest


def decode_pooling_request(body: Bytes, shape: type[Body]) -> Body:
    fields = decode_fields(body)
    for name in _OLDER_NAMES_OF_ACTIVATION:
        if name in fields:
            fields.setdefault("use_activation", fields.pop(name))
    for name in _WITHOUT_EFFECT:
        fields.pop(name, None)
    if (padding := fields.pop("padding", "do_not_pad")) != "do_not_pad":
        raise refusal("padding", "do_not_pad, since inputs are packed", padding)
    check_other_fields(fields, shape.__struct_fields__)
    return convert_fields(fields, shape)
