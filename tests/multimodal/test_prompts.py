"""A prompt with images has the tokens and the pixels that transformers' processors give it."""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.engine import EngineSettings
from ebbtide.multimodal.decoding import decode_tiles
from ebbtide.multimodal.processors import image_processor
from ebbtide.request import ModelLimits
from ebbtide.sampling_params import SamplingParams
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.processor import InputProcessor, RequestInput
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError
from ebbtide.types.vision import VisionConfig
from tests.checkpoints import CHAT_TEMPLATE, write_tokenizer
from tests.pictures import data_url, in_base64, picture, saved, url_part, user

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = {
    "qwen3_vl": {
        "image_token": "<|image_pad|>",
        "vision_bos_token": "<|vision_start|>",
        "vision_eos_token": "<|vision_end|>",
    },
    "gemma3": {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    "gemma4": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
}
WRITTEN = {
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# The patch, the merge and the tile, and the published settings of the processor.
SHAPES = {
    "idefics3": (16, 4, 512, {"size": {"longest_edge": 2048}}),
    "qwen3_vl": (16, 2, None, {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}),
    "gemma3": (14, 4, 896, {"size": {"height": 896, "width": 896}}),
    "gemma4": (16, 3, None, {}),
}
CAT, DOG = picture(90, 60, seed=1), picture(50, 130, seed=2)


def vision_config(kind):
    patch, merge, tile, processor = SHAPES[kind]
    return VisionConfig(kind, patch, merge, tile, None, processor, None, False, False)


def inputs_for(kind, folder, context=2**15, **keywords):
    tokenizer = Tokenizer(folder)
    limits = ModelLimits(context, len(tokenizer), 8, 20, True, vision=vision_config(kind))
    files = SimpleNamespace(suppressed_token_ids=(), sampling_defaults={}, end_token_ids=())
    return InputProcessor(tokenizer, files, limits, EngineSettings.from_keywords("m", **keywords))


def their_image_processor(kind, **options):
    name = {"qwen3_vl": "Qwen2VL"}.get(kind, kind.capitalize())
    own = {"idefics3": {"max_image_size": {"longest_edge": 512}}, "qwen3_vl": {"patch_size": 16}}
    options = SHAPES[kind][3] | own.get(kind, {}) | options
    return getattr(transformers, f"{name}ImageProcessorPil")(**options)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """For a kind: its tokenizer's folder, our processor and transformers'."""

    @functools.cache
    def family(kind):
        if kind == "idefics3":
            folder = Path(snapshot_download(SMOL_VLM, allow_patterns=["*.json"]))
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
            theirs = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
            theirs.chat_template = tokenizer.chat_template
        else:
            folder = tmp_path_factory.mktemp(kind)
            theirs = write_family(kind, folder)
        return SimpleNamespace(folder=folder, ours=inputs_for(kind, folder), theirs=theirs)

    return family


def write_family(kind, folder):
    write_tokenizer(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["vocab"]["ĊĊ"] = len(stored["model"]["vocab"])  # line breaks merge, as Gemma's
    stored["model"]["merges"].append(["Ċ", "Ċ"])
    stored["pre_tokenizer"]["use_regex"] = False
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=TOKENS[kind]
    )
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", WRITTEN[kind])
    tokenizer.save_pretrained(folder)
    name = {"qwen3_vl": "Qwen3VL"}.get(kind, kind.capitalize())
    parts = {"image_processor": their_image_processor(kind), "tokenizer": tokenizer}
    parts |= {} if kind == "gemma3" else {"video_processor": None}
    parts |= {"feature_extractor": None} if kind == "gemma4" else {}
    processor_class = getattr(transformers, f"{name}Processor")
    with pytest.MonkeyPatch.context() as patch:  # those for video need torchvision
        patch.setattr(processor_class, "check_argument_for_proper_class", lambda *_: None)
        return processor_class(**parts, chat_template=tokenizer.chat_template)


def request_of(inputs, prompt, keep=None, **options):
    if isinstance(prompt, list):
        prompt = Chat(prompt, ChatOptions(**options))
    given = RequestInput(prompt, SamplingParams(max_tokens=1), truncate_prompt_tokens=keep)
    return inputs.process([given], lambda: 0)[0].request


def their_chat(processor, turns, template=None):
    """Takes each turn's role and items. Returns the prompt's text, and the images."""

    def typed(item):
        return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image"}

    messages = [{"role": role, "content": list(map(typed, items))} for role, *items in turns]
    text = processor.apply_chat_template(messages, template, add_generation_prompt=True)
    return text, [item for _, *items in turns for item in items if not isinstance(item, str)]


def their_ids(processor, text, images, **options):
    return list(
        processor(text=text, images=images, add_special_tokens=False, **options).input_ids[0]
    )


def our_chat(turns):
    return [user(*items) | {"role": role} for role, *items in turns]


def assert_tiles_are_the_image_tokens(inputs, request):
    is_tile = np.zeros(len(request.prompt_token_ids), bool)
    for image in request.images:
        for tile in image.tiles:
            is_tile[tile.start : tile.stop] = True
    assert np.array_equal(is_tile, request.prompt_token_ids == inputs.images.tokens.tile_id)


TWO_IMAGES = [
    ("user", CAT, "What is this?"),
    ("assistant", "A cat."),
    ("user", "And this one?\n", DOG, "\nAnswer ", "in a word."),
]


@pytest.mark.parametrize("kind", SHAPES)
def test_two_images_in_a_chat_give_the_processors_tokens_in_every_form_of_prompt(family, kind):
    ours, theirs = family(kind).ours, family(kind).theirs
    text, images = their_chat(theirs, TWO_IMAGES)
    expected = their_ids(theirs, text, images)
    chat = request_of(ours, our_chat(TWO_IMAGES))
    assert chat.prompt_token_ids.tolist() == expected
    assert ours.chat_token_ids(Chat(our_chat(TWO_IMAGES), ChatOptions())).tolist() == expected
    assert_tiles_are_the_image_tokens(ours, chat)
    bare = [
        (role, *(each if isinstance(each, str) else {"type": "image"} for each in items))
        for role, *items in TWO_IMAGES
    ]
    render = functools.partial(ours.tokenizer.apply_chat_template, add_generation_prompt=True)
    assert render(our_chat(bare), tokenize=False) == text
    for prompt in ({"prompt": text}, {"prompt_token_ids": expected}):
        request = request_of(ours, prompt | {"multi_modal_data": {"image": images}})
        assert request.prompt_token_ids.tolist() == expected
        assert [each.tiles for each in request.images] == [each.tiles for each in chat.images]
    unexpanded = {"prompt_token_ids": ours.tokenizer.encode(text, add_special_tokens=False)}
    request = request_of(ours, unexpanded | {"multi_modal_data": {"image": images}})
    assert ours.tokenizer.decode(request.prompt_token_ids) == ours.tokenizer.decode(expected)
    assert_tiles_are_the_image_tokens(ours, request)


@pytest.mark.parametrize(
    ("kind", "template"), [("qwen3_vl", "Qwen3.5-4B"), ("gemma4", "gemma-4-E2B-it")]
)
def test_published_templates_place_the_images(family, shared_data, kind, template):
    source = (shared_data / "models" / "templates" / f"{template}.jinja").read_text()
    ours, theirs = family(kind).ours, family(kind).theirs
    request = request_of(ours, our_chat(TWO_IMAGES), chat_template=source)
    expected = their_ids(theirs, *their_chat(theirs, TWO_IMAGES, source))
    assert request.prompt_token_ids.tolist() == expected
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    messages = [user(CAT) | {"role": "system"}, user("Look.")]
    messages += [{"role": "assistant", "tool_calls": [call]}]
    messages += [user("Here:", DOG) | {"role": "tool", "tool_call_id": "1"}]
    for conversation, widths in ((messages, [90, 50]), (messages[1:], [50])):
        request = request_of(ours, conversation, chat_template=source)
        assert [image.file.width for image in request.images] == widths
        assert_tiles_are_the_image_tokens(ours, request)


@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [
        ("idefics3", (640, 480), {}),
        ("idefics3", (301, 1999), {}),
        ("idefics3", (2100, 37), {}),
        ("idefics3", (33, 33), {"size": {"longest_edge": 1024}}),
        ("idefics3", (700, 500), {"size": {"longest_edge": 512}}),
        ("idefics3", (700, 500), {"do_image_splitting": False}),
        ("gemma3", (400, 300), {}),
        ("gemma3", (1001, 300), {"do_pan_and_scan": True}),
    ],
)
def test_tiles_and_tokens_are_the_processors(family, kind, size, options):
    ours, theirs = family(kind).ours, family(kind).theirs
    turns = [("user", picture(*size), "Describe it.")]
    text, images = their_chat(theirs, turns)
    raw = {"do_rescale": False, "do_normalize": False}
    expected = theirs(text=text, images=images, add_special_tokens=False, **options, **raw)
    request = request_of(ours, our_chat(turns), mm_processor_kwargs=options)
    assert request.prompt_token_ids.tolist() == list(expected.input_ids[0])
    [image] = request.images
    pixels = np.stack(decode_tiles(image.file, image.preprocessing)).transpose(0, 3, 1, 2)
    assert np.array_equal(pixels, np.reshape(expected.pixel_values, pixels.shape))


@settings(max_examples=300)
@given(width=st.integers(1, 9000), height=st.integers(1, 9000))
@example(width=8064, height=6048)
@example(width=16, height=48)  # halves, which round to even
def test_any_size_is_resized_as_transformers_does(width, height):
    from transformers.models.gemma4.image_processing_pil_gemma4 import (
        get_aspect_ratio_preserving_size,
    )
    from transformers.models.idefics3.image_processing_pil_idefics3 import (
        get_resize_output_image_size,
    )
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    def sizes(kind):
        resizes = image_processor(vision_config(kind), {}).layout(width, height).resizes
        return [(each.height, each.width) for each in resizes]

    assert sizes("gemma4") == [get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)]
    if max(width, height) <= 200 * min(width, height):  # it refuses others
        assert sizes("qwen3_vl") == [smart_resize(height, width, 32, 65536, 16777216)]
    first = get_resize_output_image_size(SimpleNamespace(shape=(height, width)), 2048)
    asks_for = SimpleNamespace(resize=lambda _, size, resample: (size.height, size.width))
    for_encoder = transformers.Idefics3ImageProcessorPil.resize_for_vision_encoder
    assert sizes("idefics3")[:2] == [
        first,
        for_encoder(asks_for, SimpleNamespace(shape=first), 512),
    ]


@pytest.mark.parametrize("kind", SHAPES)
def test_text_that_spells_an_images_tokens_is_only_text(family, kind):
    ours = family(kind).ours
    tokens = ours.images.tokens
    spelled = f"{tokens.tile}{tokens.placeholder}{tokens.tile}"
    plain = request_of(ours, [user(*["<|endoftext|>" * 3, CAT] * 2, "<|endoftext|>" * 3)])
    request = request_of(ours, [user(*[spelled, CAT] * 2, spelled)])
    assert request.images == plain.images
    differing = request.prompt_token_ids[request.prompt_token_ids != plain.prompt_token_ids]
    assert differing.tolist() == ours.tokenizer.encode(spelled) * 3
    assert request_of(ours, [user(spelled)]).images == ()


def test_a_template_for_text_gets_the_familys_own_spelling(family):
    ours = family("qwen3_vl").ours
    request = request_of(ours, [user("a", CAT, "b", "c")], chat_template=CHAT_TEMPLATE)
    text = ours.tokenizer.decode(request.prompt_token_ids)
    pads = "<|image_pad|>" * request.images[0].num_tokens
    assert f"a\n<|vision_start|>{pads}<|vision_end|>\nb\nc<|im_end|>" in text


def test_every_clients_form_of_a_part_is_the_same_image(family, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(saved(CAT))
    ours = inputs_for("gemma4", family("gemma4").folder, allowed_local_media_path=tmp_path)
    url, text = data_url(CAT), in_base64(CAT)
    messages = [
        user(part)
        for part in (
            {"type": "image_url", "image_url": {"url": url, "detail": "high"}, "uuid": "dog"},
            {"type": "image_url", "image_url": url},
            {"image_url": url},
            {"type": "input_image", "image_url": url},
            {"type": "image", "source": {"type": "base64", "data": text}},
            {"type": "image", "base64": text, "mime_type": "image/png"},
            {"type": "image", "image": path},
            url_part(path.as_uri()),
        )
    ]
    messages.append({"role": "user", "content": "", "images": [text]})
    [digest] = {request_of(ours, [message]).images[0].digest for message in messages}
    others = [
        request_of(ours, [user(DOG)]),
        request_of(ours, [user(CAT)], mm_processor_kwargs={"max_soft_tokens": 70}),
        request_of(ours, [user(CAT)], mm_processor_kwargs={"resample": 0}),
        request_of(
            ours, [user(CAT)], media_io_kwargs={"image": {"rgba_background_color": [0] * 3}}
        ),
    ]
    assert len({digest, *(each.images[0].digest for each in others)}) == 5


def test_truncation_keeps_the_end_and_never_a_part_of_an_image(family):
    ours = inputs_for("gemma3", family("gemma3").folder, mm_processor_kwargs={"do_pan_and_scan": 1})
    messages = [user("one", picture(600, 256), "two", CAT, "three")]
    whole = request_of(ours, messages)
    assert [len(image.tiles) for image in whole.images] == [3, 1]
    length = len(whole.prompt_token_ids)
    edges = [
        edge for image in whole.images for tile in image.tiles for edge in (tile[0], tile.stop)
    ]
    for keep in {length - edge + shift for edge in edges for shift in (-1, 0, 1)}:
        cut = request_of(ours, messages, keep)
        inside = [image for image in whole.images if image.start < length - keep < image.stop]
        first = inside[0].stop if inside else length - keep
        assert np.array_equal(cut.prompt_token_ids, whole.prompt_token_ids[first:])
        assert len(cut.images) == sum(image.start >= first for image in whole.images)
        assert_tiles_are_the_image_tokens(ours, cut)


def test_a_checkpoint_lies_where_the_next_turn_parts_from_the_prompt(family):
    ours = family("qwen3_vl").ours
    request = request_of(ours, [user("Hi") | {"role": "system"}, user(CAT, "What?")])
    before, after = request.checkpoints
    assert before <= request.images[0].start
    assert after == len(request.prompt_token_ids) - 2  # a token may merge with what follows


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([user(CAT, CAT, CAT)], {}, "3 images; at most 2 .* --limit-mm-per-prompt"),
        ([user("a", b"junk")], {}, r"messages\[0\].content\[1\] is no image"),
        ([user({"type": "input_audio", "input_audio": {}})], {}, "'input_audio'.*Audio"),
        ([user({"type": "video_url", "video_url": {"url": "a"}})], {}, "'video_url'.*video"),
        ([user({"type": "image_embeds", "image_embeds": "a"})], {}, "'image_embeds'"),
        ([user({"type": "image_url", "image_url": {}, "uuid": "a"})], {}, "by an id alone"),
        ([user(url_part("cat.png"))], {}, "no data, http, https or file URL"),
        ([user(CAT)], {"mm_processor_kwargs": {"num_crops": 4}}, "'num_crops' cannot be set"),
        ([user(CAT)], {"mm_processor_kwargs": {"min_pixels": 2**30}}, "more than the model takes"),
        ({"prompt": "a", "multi_modal_data": {"image": CAT}}, {}, "0 times.* 1 images"),
        ({"prompt": "a", "multi_modal_data": {"video": CAT}}, {}, "'video'"),
        ({"prompt": "a", "multi_modal_data": {"image": np.ones((9, 64, 64))}}, {}, "embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_used_is_refused_by_name(family, prompt, options, cause):
    ours = inputs_for("qwen3_vl", family("qwen3_vl").folder, limit_mm_per_prompt={"image": 2})
    with pytest.raises(InvalidRequestError, match=cause):
        request_of(ours, prompt, **options)


def test_images_that_pass_the_context_are_counted_without_being_decoded(family):
    ours = inputs_for("qwen3_vl", family("qwen3_vl").folder, context=1000)
    with pytest.raises(PromptTooLongError, match="1,024 of them for images"):
        request_of(ours, [user(Image.new("1", (1024, 1024)))])
