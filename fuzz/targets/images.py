"""An image's file, from its header to its tiles, and the parts and URLs that bring one."""

import base64
import contextlib
import warnings
from types import SimpleNamespace

from ebbtide.chat.formatter import ChatOptions
from ebbtide.config.engine import EngineSettings
from ebbtide.multimodal.decoding import decode_tiles
from ebbtide.multimodal.headers import read_header
from ebbtide.multimodal.processors import image_processor
from ebbtide.request import ModelLimits
from ebbtide.serving.inputs.chat_plan import Chat
from ebbtide.serving.inputs.processor import InputProcessor
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.images import Preprocessing, naming
from ebbtide.types.vision import VisionConfig
from fuzz.target import Target, as_object, as_seeds
from tests.checkpoints import edit_json, write_tokenizer
from tests.pictures import data_url, picture, saved, url_part, user

_MOST_PIXELS = 2**20
_CONFIG = VisionConfig("idefics3", 4, 2, 16, None, {"size": {"longest_edge": 32}}, 0, False, False)
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@contextlib.contextmanager
def image_file(folder):
    """A file whose header is taken must give tiles of the planned sizes, or be refused."""
    processor, small = image_processor(_CONFIG, {}), picture(9, 6)

    def parse(data):
        with naming("the image"), warnings.catch_warnings(action="ignore"):
            file = read_header(data, _MOST_PIXELS)
            steps = Preprocessing(processor.layout(file.width, file.height).resizes, 1)
            tiles = decode_tiles(file, steps)
        assert [tile.shape for tile in tiles] == [(*size, 3) for size in steps.tile_sizes]

    seeds = [saved(small, name, orientation=6) for name in ("JPEG", "PNG", "WEBP", "TIFF")]
    seeds += [saved(small.quantize(4), name, transparency=1) for name in ("GIF", "PNG")]
    seeds += [saved(small.convert("L").convert("I;16"), name) for name in ("PNG", "TIFF")]
    seeds += [saved(small.convert("CMYK"), "JPEG", progressive=True), saved(small, "BMP")]
    yield Target(parse, seeds, ["multimodal/headers.py"])


@contextlib.contextmanager
def image_chat(folder):
    """No host is allowed, so no input makes a connection. Files are those of `folder`."""
    write_tokenizer(folder)
    added = {"300": {"content": "<image>", "special": True}}
    edit_json(folder / "tokenizer_config.json", chat_template=_TEMPLATE, added_tokens_decoder=added)
    (folder / "a.png").write_bytes(data := saved(picture(3, 2)))
    tokenizer = Tokenizer(folder)
    limits = ModelLimits(4096, len(tokenizer), 1, 20, vision=_CONFIG)
    files = SimpleNamespace(suppressed_token_ids=(), sampling_defaults={}, end_token_ids=())
    settings = EngineSettings.from_keywords("m", allowed_local_media_path=folder)
    inputs = InputProcessor(tokenizer, files, limits, settings)

    def parse(data):
        fields = as_object(data)
        options = {name: fields.get(name) for name in ("mm_processor_kwargs", "media_io_kwargs")}
        with warnings.catch_warnings(action="ignore"):
            inputs.chat_token_ids(Chat(fields.get("messages"), ChatOptions(**options)))

    source = {"type": "base64", "data": base64.b64encode(data).decode()}
    seeds = as_seeds(
        {"messages": [user("<image>", url_part(data_url(data)), "a", "b")]},
        {
            "messages": [user({"type": "image", "source": source})],
            "mm_processor_kwargs": {"size": {"longest_edge": 16}, "do_image_splitting": False},
        },
        {
            "messages": [user(url_part((folder / "a.png").as_uri())) | {"images": []}],
            "media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}},
        },
    )
    yield Target(
        parse, seeds, ["chat/images.py", "multimodal/sources.py", "multimodal/processors.py"]
    )
