"""Images in an engine: what is cached and encoded, and where their memory comes from."""

import functools
import random

import pytest

from ebbtide.engine_core.hosting import hosted_model, housekeeping, images
from ebbtide.engine_core.hosting.vision import VisionEncoder
from ebbtide.request import IMAGE_FAILURE
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.sizes import MIB
from tests.engine.hosting import Driver, Gate
from tests.engine.with_images import add_image
from tests.pictures import picture, png_claiming, saved
from tests.scheduler.toy import prompt, request
from tests.vision_checkpoints import save_vision_family

CAT, DOG = (saved(picture(64, 48, seed)) for seed in (1, 2))
PHOTO = saved(picture(2000, 1500), "JPEG")  # 12 MB once it is decoded
KV_HEAVY = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 32}


class ImageDriver(Driver):
    def __init__(self, folder, names="a", **keywords):
        super().__init__(folder, names, **{"max_model_len": 512} | keywords)

    def ask(self, *parts, model="a", max_tokens=4, **options):
        """A part is a file, or the length and the seed of some words."""
        asked = request(next(self._ids), [], max_tokens=max_tokens, **options)
        for part in parts:
            ids = asked.prompt_token_ids
            if isinstance(part, bytes):
                add_image(asked, self.limits[model].vision, part, len(ids))
            else:
                asked.prompt_token_ids = request(0, [*ids, *prompt(*part, 200)]).prompt_token_ids
        self.host.add(model, asked)
        return asked.request_id

    def answer(self, *parts, **options):
        """The tokens, how many of the prompt's were cached, and the images that were encoded."""
        before = self.model().engine.images.num_encoded
        request_id = self.ask(*parts, **options)
        self.run()
        num_encoded = self.model().engine.images.num_encoded - before
        return self.tokens[request_id], self.cached[request_id], num_encoded

    def image_memory(self):
        memory = self.model().memory
        return memory["vision_tower"], memory["images"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder(family):
        text = {"max_position_embeddings": 1024} | (KV_HEAVY if family == "qwen3_vl" else {})
        return save_vision_family(tmp_path_factory.mktemp(family), family, text=text)

    return folder


@pytest.fixture
def start(folders, monkeypatch):
    monkeypatch.setattr(hosted_model, "MOST_LINGER_SECONDS", 0.0)
    drivers = []

    def start(names="a", family="qwen3_vl", **keywords):
        drivers.append(ImageDriver(folders(family), names, **keywords))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.host.close()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_two_images_after_the_same_words_share_no_block_in_memory_or_on_disk(
    start, family, tmp_path
):
    """The images have one size, and so the same tokens. They begin inside the third block."""
    words, after, options = (40, 0), (30, 1), {"checkpoints": (32, 48, 112)}
    expected = start(family=family).answer(words, DOG, after, **options)[0]
    driver = start(family=family, block_size=16, prefix_cache_dir=tmp_path)
    of_cat = driver.answer(words, CAT, after, **options)[0]
    driver.host.close()
    assert of_cat != expected

    driver = start(family=family, block_size=16, prefix_cache_dir=tmp_path)
    assert driver.answer(words, CAT, after, **options) == (of_cat, 112, 0)
    assert driver.model().engine.disk_hits == 112
    assert driver.image_memory() == (0, 0)
    assert driver.answer(words, DOG, after, **options) == (expected, 32, 1)
    assert driver.answer(words, DOG, after, **options) == (expected, 112, 0)


def test_an_image_is_encoded_once_for_each_salt_and_decoded_only_for_that(start, monkeypatch):
    decoded, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda image: decoded.append(1) or decode(image))
    driver = start()
    assert driver.image_memory() == (0, 0)
    assert driver.answer((5, 0), CAT, (5, 1), CAT, n=3)[2] == 1
    assert driver.answer((9, 2), CAT)[1:] == (0, 0)
    assert driver.answer((9, 2), CAT, salt="other")[1:] == (0, 1)
    stats = driver.model().engine.images
    assert (len(decoded), stats.num_queries, stats.num_hits) == (2, 4, 2)
    uncached = start(mm_processor_cache_gb=0)
    assert [uncached.answer((9, seed), CAT)[2] for seed in range(2)] == [1, 1]


def test_the_tower_and_the_encodings_go_back_when_idle_and_in_sleep(start, monkeypatch):
    monkeypatch.setattr(housekeeping, "INTERVAL_SECONDS", 0.0)
    driver = start()
    charged = dict(driver.host.budget.ledger.charges)
    expected = driver.answer(CAT)[0]
    assert min(driver.image_memory()) > 0
    monkeypatch.setattr(housekeeping, "_MOST_IDLE_PART_SECONDS", 0.0)
    driver.host.maintain()
    assert [size > 0 for size in driver.image_memory()] == [False, True]
    driver.host.sleep()
    driver.host.wake_up()
    assert driver.host.budget.ledger.charges == charged
    assert driver.answer(CAT, salt="new") == (expected, 0, 1)
    monkeypatch.setattr(housekeeping, "_expiry", lambda _: 0.0)
    driver.host.maintain()
    assert driver.host.budget.ledger.charges == charged


def test_a_stream_goes_on_while_an_image_is_decoded_and_between_slices_of_its_encoding(
    start, monkeypatch
):
    allowances, encoding = [], VisionEncoder.encoding

    def in_ten_slices(tower, tiles):
        for _ in range(10):
            allowances.append((yield))
        return (yield from encoding(tower, tiles))

    monkeypatch.setattr(VisionEncoder, "encoding", in_ten_slices)
    driver = start(serving=True, target_step_seconds=5.0, speculative_config={"method": "none"})
    stream = driver.ask((5, 0), max_tokens=500)
    with Gate(images, "_decode") as gate:
        waiting = driver.ask(CAT)
        driver.run(until=lambda: gate.is_reached() and len(driver.tokens[stream]) > 20)
    driver.run(until=lambda: allowances)
    before = len(driver.tokens[stream])
    driver.run(until=lambda: len(allowances) == 10)
    assert len(driver.tokens[stream]) == before + 9
    assert all(0 < seconds < 5 for seconds in allowances)
    driver.run()
    assert driver.reasons[waiting] == "length"


def test_an_abort_gives_back_what_its_image_holds(start):
    driver = start(serving=True)
    with Gate(images, "_decode") as gate:
        aborted = driver.ask(PHOTO)
        driver.run(until=gate.is_reached)
        driver.host.abort(aborted)
        driver.run()
        assert driver.image_memory()[1] > 12e6  # the thread still has its bitmap
    assert driver.answer(CAT)[2] == 1
    assert driver.reasons[aborted] == "abort"
    assert driver.image_memory()[1] < MIB


def test_a_damaged_image_ends_only_the_requests_that_have_it(start):
    driver, damaged = start(), png_claiming(64, 48)
    asked = [driver.ask((9, seed), image) for seed, image in enumerate((damaged, CAT, damaged))]
    driver.run()
    assert [driver.reasons[each] for each in asked] == ["error", "length", "error"]
    assert driver.causes[asked[0]].startswith(f"{IMAGE_FAILURE}: the image cannot be read as PNG")


def test_an_image_that_could_never_run_is_refused_at_once(start):
    driver = start()
    queued = driver.ask(PHOTO)
    driver.leave_for_kv(20 * MIB)
    with pytest.raises(
        InvalidRequestError, match=r"2,000 by 1,500 pixels, needs .* --memory-limit"
    ):
        driver.ask(PHOTO)
    assert driver.answer(CAT)[2] == 1
    assert "needs" in driver.causes[queued]  # the limit was lowered after it was let in
    with pytest.raises(InvalidRequestError, match=r"16 tokens .* --max-num-batched-tokens"):
        start(family="gemma3", max_num_batched_tokens=15, max_num_seqs=4).ask(CAT)


def test_the_plan_shows_images_and_a_preset_leaves_a_step_room_for_one(start):
    table = "\n".join(start().host.plan.table())
    assert "Vision tower" in table
    assert "Encoding an image" in table
    assert "Vision" not in "".join(start(language_model_only=True).host.plan.table())
    keywords = {"max_num_batched_tokens": None, "max_num_seqs": 1, "preset": "latency"}
    keywords["mm_processor_kwargs"] = {"max_soft_tokens": 1120}
    [needs] = start(family="gemma4_unified", **keywords).host.plan.models
    assert needs.token_budget >= 1120


@pytest.mark.parametrize("seed", range(1, 4))
def test_any_mix_of_images_loads_leases_aborts_and_sleeps_gives_the_same_tokens(start, seed):
    """The limit is the least at which the photo is let in, so it must take from all others."""
    draw, alone = random.Random(seed), start(enable_prefix_caching=False)
    driver = start(
        "ab",
        serving=True,
        elastic_kv=seed != 3,
        kv_cache_memory_bytes=None if seed != 3 else 8 * MIB,
        preemption_mode=draw.choice(["recompute", "swap"]),
    )
    asked, aborted = {}, set()
    for room in range(8, 100, 2):
        try:
            driver.leave_for_kv(room * MIB, loaded=1 if seed != 3 else 2)
            asked[driver.ask((200, 0), PHOTO, max_tokens=20)] = ((200, 0), PHOTO), 20
            break
        except ValueError:
            continue
    assert room > 16
    for _ in range(14):
        kinds = [(draw.choice([3, 60]), draw.randrange(2)), CAT, DOG, PHOTO]
        parts = (
            *draw.choices(kinds, [6, 2, 2, 1], k=draw.randint(1, 3)),
            (draw.choice([1, 250]), 2),
        )
        max_tokens = draw.choice([1, 30])
        asked[driver.ask(*parts, model=draw.choice("ab"), max_tokens=max_tokens)] = (
            parts,
            max_tokens,
        )
        match draw.randrange(6):
            case 0 | 1:
                driver.host.budget.ask_lease(draw.choice([0, 2**40]))
            case 2:
                aborted.add(victim := draw.choice(list(asked)))
                driver.host.abort(victim)
            case 3:
                driver.host.sleep(draw.randrange(3), "keep")
                driver.host.wake_up()
        for _ in range(draw.randrange(6)):
            driver.step()
    driver.run(most_steps=3000)
    for request_id in asked.keys() - aborted:
        parts, max_tokens = asked[request_id]
        assert driver.tokens[request_id] == alone.answer(*parts, max_tokens=max_tokens)[0]
