"""While weights or an adapter are read, other requests go on, within the limit, to the same end."""

import random
import shutil
import threading
from concurrent.futures import Future

import pytest

from ebbtide.backends.cpu.lora import CpuAdapterStore
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.engine_core.hosting import dispatch, housekeeping, residency
from ebbtide.lora.locate import refer_to
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.sizes import MIB
from ebbtide.weights.watch import FileWatch
from tests.adapters import write_adapter
from tests.checkpoints import write_checkpoint
from tests.engine.hosting import Driver, Gate, write_kv_heavy_model
from tests.weights.replacing import overwrite


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_kv_heavy_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(folder):
    drivers = []

    def start(names="a", folder=folder, serving=True, **keywords):
        drivers.append(Driver(folder, names, serving=serving, **keywords))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.host.close()


def answer(driver, *request, **keywords):
    key = driver.add(*request, **keywords)
    driver.run()
    return driver.tokens[key]


def go_on_streaming(driver, gate, name="a"):
    """A whole request is answered while the gate holds another thread."""
    driver.run(until=gate.is_reached)
    key = driver.add(name, 20, 10)
    driver.run(until=lambda: key in driver.reasons)
    assert gate.is_reached()
    assert driver.reasons[key] == "length"
    return driver.tokens[key]


def test_a_request_is_answered_while_a_model_is_added(start):
    driver = start()
    expected = answer(driver, "a", 20, 10)
    with Gate(CpuRunner, "load_weights") as gate:
        added = driver.host.add_model_between_steps("b", driver.settings)
        assert go_on_streaming(driver, gate) == expected
        stats, needs = driver.host.stats(), driver.host.plan.models
        assert (added.done(), stats.models["b"].loading, driver.loaded()) == (False, True, "a")
        assert stats.charged >= sum(each.loaded_bytes for each in needs)
    driver.run()
    assert added.result().limits == driver.limits["a"]
    assert answer(driver, "b", 20, 10) == expected


@pytest.mark.parametrize("slow", [(CpuRunner, "load_weights"), (FileWatch, "has_same_content")])
def test_a_request_is_answered_while_replaced_files_are_read(start, tmp_path, slow):
    own, other = write_checkpoint(tmp_path / "own"), write_checkpoint(tmp_path / "other", seed=1)
    driver, beside, fresh = start("b", own), start(), start("b", other)
    driver.host.add_models({"a": (beside.settings, beside.files)})
    driver.host._models["b"].unload()
    overwrite(own / "model.safetensors", other / "model.safetensors")
    with Gate(*slow) as gate:
        waiting, dropped = driver.add("b", 20, 10), driver.add("b", 20, 10)
        go_on_streaming(driver, gate)
        driver.host.abort(dropped)
        driver.step()
        assert (driver.reasons.get(waiting), driver.reasons[dropped]) == (None, "abort")
    driver.run()
    assert driver.tokens[waiting] == answer(fresh, "b", 20, 10)


def test_after_a_sleep_a_model_works_while_the_next_is_still_loading(start):
    driver = start("ab")
    driver.host.sleep()
    with Gate(driver.host._models["b"]._runners[0], "load_weights") as gate:
        awake = driver.host.wake_up()
        go_on_streaming(driver, gate)
        assert not awake.done()
    driver.run()
    assert (awake.result(), driver.loaded()) == (True, "ab")


@pytest.mark.parametrize("why", ["removed", "its room is needed"])
def test_a_request_is_answered_while_weights_are_given_back(start, why):
    driver = start("abc", max_model_len=128)
    driver.host._models["c"].unload()
    driver.leave_for_kv(4 * MIB, loaded=2)
    driver.host._models["b"].last_used = 0
    with Gate(CpuRunner, "unload_weights") as gate:
        driver.host.remove_model("b") if why == "removed" else driver.add("c", 20, 10)
        go_on_streaming(driver, gate)
        assert "b/loaded" in driver.host.budget.ledger.charges
    driver.run()
    assert driver.loaded() == ("a" if why == "removed" else "ac")


def test_what_needs_a_loading_models_memory_waits_for_it_and_does_not_fail(start, monkeypatch):
    monkeypatch.setattr(dispatch, "_STALLS_BEFORE_FAILING", 3)
    driver = start("ab", max_model_len=1024)
    driver.host._models["b"].unload()
    driver.leave_for_kv(16 * MIB, loaded=1)
    with Gate(CpuRunner, "load_weights") as gate:
        short = driver.add("b", 8, 2)
        driver.run(until=gate.is_reached)
        whole = driver.add("a", 1000, 4)
        lowered = driver.host.set_memory_limit(driver.host.plan.least_limit)
        for _ in range(20):
            driver.step()
        assert (driver.reasons, lowered.done()) == ({}, False)
    driver.run()
    assert driver.reasons == {short: "length", whole: "length"}


def test_a_sleep_during_a_load_ends_with_nothing_loaded(start):
    driver = start()
    with Gate(CpuRunner, "load_weights") as gate:
        driver.host.add_model_between_steps("b", driver.settings)
        driver.run(until=gate.is_reached)
        driver.host.sleep()
    driver.run()
    stats = driver.host.stats()
    assert stats.sleeping
    assert stats.charged == sum(stats.shared_memory.values())


def test_a_model_that_fails_in_the_background_leaves_no_trace(start, monkeypatch):
    def fail(runner):
        raise ModelLoadError("a tensor is damaged.")

    driver = start()
    before = driver.host.plan.models, dict(driver.host.budget.ledger.charges)
    monkeypatch.setattr(CpuRunner, "load_weights", fail)
    added = driver.host.add_model_between_steps("b", driver.settings)
    driver.run()
    assert "damaged" in str(added.exception())
    assert (driver.host.plan.models, driver.host.budget.ledger.charges) == before


def test_others_pass_a_request_whose_adapter_is_being_read(start, tiny_llama, tmp_path):
    driver, inline = (start("a", tiny_llama, each, enable_lora=True) for each in (True, False))
    good, gone = (
        refer_to(
            name, str(write_adapter(tmp_path / name, tiny_llama, seed=seed)), inline.settings.model
        )[0]
        for seed, name in enumerate(("good", "gone"))
    )
    shutil.rmtree(gone.folder)
    with Gate(CpuAdapterStore, "load") as gate:
        adapted, failing = (driver.add("a", 20, 10, adapter=each) for each in (good, gone))
        plain = go_on_streaming(driver, gate)
        assert adapted not in driver.reasons
    driver.run()
    assert driver.tokens[adapted] == answer(inline, "a", 20, 10, adapter=good) != plain
    assert "adapter 'gone'" in driver.causes[failing]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_changes_during_slow_loads_gives_the_same_tokens(
    start, folder, monkeypatch, tmp_path, seed
):
    """Each load takes a random number of steps."""
    monkeypatch.setattr(residency, "LEAST_TURN_SECONDS", 0.0)
    monkeypatch.setattr(housekeeping, "INTERVAL_SECONDS", 0.0)
    options = {"max_model_len": 256, "enable_lora": True, "max_cpu_loras": 1}
    draw, alone = random.Random(seed), start(serving=False, **options)
    driver = start("abc", target_step_seconds=0.002, **options)
    folders = [write_adapter(tmp_path / str(each), folder, seed=each) for each in range(2)]
    adapters = [None, *(refer_to("x", str(each), alone.settings.model)[0] for each in folders)]
    submitted, changes, permits = {}, [], threading.Semaphore(0)
    load_weights = CpuRunner.load_weights
    monkeypatch.setattr(
        CpuRunner, "load_weights", lambda self: permits.acquire() and load_weights(self)
    )
    try:
        for _ in range(25):
            request = (draw.choice([5, 200]), draw.choice([1, 12]), 0, draw.choice(adapters))
            submitted[driver.add(draw.choice("abc"), *request)] = request
            match draw.randrange(8):
                case 0 | 1:
                    changes.append(driver.leave_for_kv(6 * MIB, loaded=draw.randint(1, 3)))
                case 2:
                    driver.host.budget.ask_lease(draw.randrange(20 * MIB))
                case 3:
                    changes += [driver.host.sleep(1, "keep"), driver.host.wake_up()]
                case 4 | 5:
                    permits.release()
            for _ in range(draw.randrange(6)):
                driver.step()
    finally:
        permits.release(10_000)
    driver.run()
    assert not any(each.exception(0) for each in changes if isinstance(each, Future))
    expected = {request: answer(alone, "a", *request) for request in set(submitted.values())}
    assert driver.tokens == {key: expected[request] for key, request in submitted.items()}
