"""Many models under one limit: every request completes, with the tokens that it has alone."""

import functools
import random
import shutil
import time

import pytest

from ebbtide.engine_core.hosting import hosted_model as hosted
from ebbtide.engine_core.hosting import housekeeping, residency
from ebbtide.types.errors import InvalidRequestError, SettingsError
from ebbtide.types.sizes import MIB
from tests.engine.hosting import Driver, FakeMachine, write_kv_heavy_model

ONE_CONTEXT = 16 * MIB  # the KV of 1,024 tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_kv_heavy_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(folder):
    drivers = []

    def start(names="a", folder=folder, **keywords):
        drivers.append(Driver(folder, names, **keywords))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.host.close()


@pytest.fixture(scope="module")
def alone(folder):
    """The tokens of a request that has a roomy host to itself."""
    driver = Driver(folder, enable_prefix_caching=False)

    @functools.cache
    def alone(*request):
        request_id = driver.add("a", *request)
        driver.run()
        return driver.tokens[request_id]

    yield alone
    driver.host.close()


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    """How long a model lingers depends on how long its load happened to take."""
    monkeypatch.setattr(hosted, "MOST_LINGER_SECONDS", 0.0)


@pytest.fixture
def eager_housekeeping(monkeypatch):
    monkeypatch.setattr(housekeeping, "INTERVAL_SECONDS", 0.0)
    monkeypatch.setattr(housekeeping, "IDLE_SECONDS", 0.0)


def submit(driver, models, requests):
    return {driver.add(model, *each): each for each in requests for model in models}


def assert_all_right(driver, submitted, alone):
    assert {key: driver.tokens[key] for key in submitted} == {
        key: alone(*request) for key, request in submitted.items()
    }
    assert {driver.reasons[key] for key in submitted} == {"length"}
    assert all(model.kv_pages["live"] == 0 for model in driver.host.stats().models.values())


def test_one_model_may_use_all_the_kv_room_while_the_other_is_idle(start):
    driver = start("ab")
    driver.leave_for_kv(2 * ONE_CONTEXT)
    submit(driver, "a", [(200, 50, seed) for seed in range(8)])
    driver.run(until=lambda: driver.model().kv_pages["live"] > 1.5 * ONE_CONTEXT)
    assert driver.host.has_work


def test_a_flood_that_holds_all_the_kv_does_not_starve_another_model(start, alone):
    driver = start("ab")
    driver.leave_for_kv(2 * ONE_CONTEXT)
    flood = submit(driver, "a", [(150, 90, seed) for seed in range(24)])
    driver.run(until=lambda: driver.model().engine.num_running >= 8)
    late = submit(driver, "b", [(200, 4, seed) for seed in range(3)])
    driver.run(until=lambda: late.keys() <= driver.reasons.keys())
    assert len(flood.keys() & driver.reasons.keys()) < 12
    driver.run()
    assert_all_right(driver, flood | late, alone)


def test_busy_models_share_time_and_not_steps(start, monkeypatch):
    driver, clock = start("ab"), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for name, seconds in (("a", 0.010), ("b", 0.001)):
        engine = driver.host._models[name].engine

        def step(real=engine.step, seconds=seconds):
            clock[0] += seconds
            return real()

        monkeypatch.setattr(engine, "step", step)
    slow = driver.add("a", 4, 500)
    driver.run(until=lambda: len(driver.tokens[slow]) == 50)
    quick = driver.add("b", 4, 200)
    driver.run(until=lambda: quick in driver.reasons)
    # Had the idle model saved up time, the other would have stood still.
    assert len(driver.tokens[slow]) == pytest.approx(50 + 200 / 10, abs=2)


def test_sequences_that_each_need_most_of_the_room_do_not_block_each_other(start, alone):
    driver = start("abc", max_model_len=512)
    driver.leave_for_kv(3 * ONE_CONTEXT // 2)
    submitted = submit(driver, "abc", [(100, 400, 1), (480, 30, 2), (500, 2, 3)])
    driver.run()
    assert_all_right(driver, submitted, alone)


def test_three_busy_models_with_room_for_two_take_turns(start, alone, monkeypatch):
    monkeypatch.setattr(residency, "LEAST_TURN_SECONDS", 0.0)
    driver = start("abc", max_model_len=128, max_num_seqs=2)
    driver.leave_for_kv(4 * MIB, loaded=2)
    submitted = submit(driver, "abc", [(40, 20, seed) for seed in range(12)])
    while driver.host.has_work:
        driver.step()
        assert len(driver.loaded()) <= 2
    assert_all_right(driver, submitted, alone)
    stats = driver.host.stats().models.values()
    assert sum(model.num_loads for model in stats) < sum(m.engine.num_steps for m in stats) / 10


def test_a_model_that_never_runs_dry_still_gives_up_its_turn(start, monkeypatch):
    monkeypatch.setattr(residency, "LEAST_TURN_SECONDS", 0.0)
    driver = start("ab", max_model_len=256)
    driver.leave_for_kv(4 * MIB, loaded=1)
    first = driver.add("a", 8, 8)
    driver.run(until=lambda: driver.tokens[first])
    waiting = driver.add("b", 8, 8)
    for _ in range(20_000):
        if waiting in driver.reasons:
            break
        if driver.model().engine.num_waiting == 0:
            driver.add("a", 8, 8)
        driver.step()
    assert driver.reasons[waiting] == "length"


def test_clients_that_send_one_request_at_a_time_do_not_cost_a_load_each(start, monkeypatch):
    driver, clock = start("abc", max_model_len=128), [time.monotonic()]
    driver.leave_for_kv(4 * MIB, loaded=2)
    monkeypatch.setattr(hosted, "MOST_LINGER_SECONDS", 1.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for model in driver.host._models.values():

        def load(real=model._runners[0].load_weights):
            clock[0] += 0.3
            real()

        monkeypatch.setattr(model._runners[0], "load_weights", load)
    driver.host.sleep()
    driver.host.wake_up()
    open_ids, answered = {}, dict.fromkeys("abc", 0)
    while min(answered.values()) < 100:
        for name in answered.keys() - open_ids.keys():
            open_ids[name] = driver.add(name, 8, 2)
        finished = [name for name, key in open_ids.items() if key in driver.reasons]
        driver.step()  # the engine goes on while those replies are on their way
        clock[0] += 0.01
        for name in finished:
            answered[name] += 1
            del open_ids[name]
        assert max(answered.values()) < 1000
    assert sum(driver.model(name).num_loads for name in "abc") < 20


def test_cached_prefixes_go_before_idle_weights_and_those_before_sequences(start, alone):
    driver = start("ab")
    driver.leave_for_kv(ONE_CONTEXT + 4 * MIB)
    submit(driver, "b", [(1000, 1, 0)])
    driver.run()
    submit(driver, "a", [(1000, 1, 0)])
    driver.run()
    assert driver.model("b").kv_pages["cached"] <= 4 * MIB
    assert driver.loaded() == "ab"
    submitted = submit(driver, "a", [(600, 100, 1), (600, 100, 2)])
    driver.run()
    assert (driver.loaded(), driver.model().engine.num_preemptions) == ("a", 0)
    submitted |= submit(driver, "b", [(30, 5, 0)])
    driver.run()
    assert_all_right(driver, submitted, alone)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_lowering_the_limit_preempts_and_then_completes(start, alone, mode):
    driver = start(preemption_mode=mode)
    submitted = submit(driver, "a", [(250, 40, seed) for seed in range(10)])
    driver.run(until=lambda: driver.model().kv_pages["live"] > 2 * ONE_CONTEXT)
    driver.leave_for_kv(ONE_CONTEXT)
    assert driver.host.stats().charged <= driver.host.stats().limit
    assert driver.model().engine.num_preemptions > 0
    driver.run()
    assert_all_right(driver, submitted, alone)


def test_a_limit_too_low_for_one_sequence_is_refused_and_changes_nothing(start):
    driver = start()
    before = driver.host.stats().limit
    with pytest.raises(SettingsError, match=r"The least is \d+MiB"):
        driver.leave_for_kv(ONE_CONTEXT - MIB)
    assert driver.host.stats().limit == before


def test_a_lease_takes_memory_from_sequences_but_never_the_last_ones(start, alone):
    driver = start(serving=True)
    driver.leave_for_kv(3 * ONE_CONTEXT)
    submitted = submit(driver, "a", [(250, 40, seed) for seed in range(10)] + [(1000, 24, 0)])
    driver.run(until=lambda: driver.model().kv_pages["live"] > 2 * ONE_CONTEXT)
    before = driver.host.budget.lease.granted
    driver.host.budget.ask_lease(1 << 40)
    assert driver.host.budget.lease.granted == before + 2 * ONE_CONTEXT
    assert driver.host.stats().shared_memory["requests"] == driver.host.budget.lease.granted
    driver.run()
    assert_all_right(driver, submitted, alone)
    driver.host.budget.ask_lease(0)
    assert driver.host.budget.lease.granted == before


@pytest.mark.usefixtures("eager_housekeeping")
def test_what_the_engine_holds_beyond_its_plan_is_reported_with_the_lease(start):
    machine = FakeMachine()
    driver = start(serving=True, machine=machine)
    machine.resident_bytes = 1 << 40
    driver.host.maintain()
    assert (1 << 40) - driver.host.stats().charged <= driver.host.budget.lease.overrun < 1 << 40
    machine.resident_bytes = 0
    driver.host.maintain()
    assert driver.host.budget.lease.overrun == 0


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_loads_limits_aborts_and_sleeps_gives_the_same_tokens(
    start, alone, monkeypatch, tmp_path, seed
):
    monkeypatch.setattr(residency, "LEAST_TURN_SECONDS", 0.0)
    draw = random.Random(seed)
    mode = draw.choice(["recompute", "swap"])
    driver = start("abc", serving=True, max_model_len=512, preemption_mode=mode)
    submitted, aborted = {}, set()
    for _ in range(30):
        request = (draw.choice([5, 130, 450]), draw.choice([1, 20, 60]), draw.randrange(2))
        submitted |= submit(driver, draw.choice("abc"), [request])
        match draw.randrange(8):
            case 0 | 1:
                driver.leave_for_kv(draw.choice([8, 10, 20]) * MIB, loaded=draw.randint(1, 3))
            case 2:
                driver.host.budget.ask_lease(draw.randrange(40 * MIB))
            case 3:
                aborted.add(victim := draw.choice(list(submitted)))
                driver.host.abort(victim)
            case 4:
                driver.host.sleep(draw.randrange(3), "keep")
                driver.host.wake_up()
        for _ in range(draw.randrange(8)):
            driver.step()
    driver.run()
    assert driver.reasons.keys() == submitted.keys()
    assert_all_right(driver, {k: v for k, v in submitted.items() if k not in aborted}, alone)


@pytest.mark.parametrize("elastic", [True, False])
def test_sleep_gives_back_weights_and_kv_and_keeps_requests_if_asked(start, alone, elastic):
    driver = start(elastic_kv=elastic, kv_cache_memory_bytes="32MiB")
    submitted = submit(driver, "a", [(100, 30, 0)])
    driver.run(until=lambda: driver.tokens[0])
    driver.host.sleep(1, "keep")
    submitted |= submit(driver, "a", [(20, 5, 1)])
    stats = driver.host.stats()
    assert stats.charged == sum(stats.shared_memory.values())
    driver.host.wake_up(["weights"])
    assert (driver.host.is_sleeping, driver.host.has_work, driver.loaded()) == (True, False, "a")
    driver.host.wake_up(["kv_cache"])
    driver.run()
    assert_all_right(driver, submitted, alone)


def test_sleep_aborts_open_requests_by_default(start):
    driver = start()
    running = driver.add("a", 10, 500)
    driver.step()
    driver.host.sleep()
    queued, dropped = driver.add("a", 10, 5), driver.add("a", 10, 5)
    driver.host.abort(dropped)
    driver.run()
    assert driver.reasons == {running: "abort", dropped: "abort"}
    driver.host.wake_up()
    driver.run()
    assert driver.reasons[queued] == "length"


def test_sleep_can_wait_for_open_requests_while_later_ones_are_held(start):
    driver = start()
    early = driver.add("a", 10, 20)
    driver.host.sleep(2, "wait")
    late = driver.add("a", 10, 5)
    driver.run()
    assert (driver.reasons, driver.host.is_sleeping) == ({early: "length"}, True)
    driver.host.wake_up()
    driver.run()
    assert driver.reasons[late] == "length"


def test_bad_sleep_arguments_are_refused_by_name(start):
    host = start().host
    for call, name in [
        (lambda: host.sleep(3), "level"),
        (lambda: host.sleep(1, "nap"), "mode"),
        (lambda: host.wake_up(["weight"]), "tags"),
    ]:
        with pytest.raises(InvalidRequestError, match=name):
            call()
    assert not host.is_sleeping


def test_models_come_and_go_while_another_serves(start, alone):
    driver = start()
    submitted = submit(driver, "a", [(100, 60, 0)])
    driver.step()
    before = driver.host.stats().shared_memory
    driver.host.add_model("b", driver.settings, driver.files)
    with pytest.raises(SettingsError, match="served already"):
        driver.host.add_model("b", driver.settings, driver.files)
    doomed = driver.add("b", 10, 900)
    driver.run(until=lambda: driver.tokens[doomed])
    driver.host.remove_model("b")
    driver.run()
    assert driver.reasons[doomed] == "abort"
    assert_all_right(driver, submitted, alone)
    stats = driver.host.stats()
    assert stats.shared_memory == before
    with pytest.raises(InvalidRequestError, match="'b' is not served"):
        driver.add("b", 1, 1)
    driver.host.remove_model("a")
    assert driver.host.stats().charged == sum(driver.host.stats().shared_memory.values())


@pytest.mark.usefixtures("eager_housekeeping")
def test_an_idle_model_is_unloaded_after_its_time_and_keeps_its_prefixes(start, alone):
    driver = start(unload_after_idle=1e-9)
    submitted = submit(driver, "a", [(100, 5, 0)])
    driver.run()
    driver.host.maintain()
    assert driver.loaded() == ""
    submitted |= submit(driver, "a", [(100, 5, 0)])
    driver.run()
    assert_all_right(driver, submitted, alone)
    assert (driver.cached[1], driver.model().num_loads) == (96, 2)


@pytest.mark.usefixtures("eager_housekeeping")
def test_a_host_that_runs_short_gets_the_cache_and_then_idle_weights(start):
    machine = FakeMachine(total=25 << 30)  # short below 1 GiB
    driver = start(machine=machine)
    submit(driver, "a", [(1000, 1, seed) for seed in range(3)])
    driver.run()

    def backed():
        return sum(driver.model().kv_pages[state] for state in ("spare", "cached"))

    assert backed() >= 3 * ONE_CONTEXT
    machine.available = (1 << 30) - 2 * ONE_CONTEXT
    driver.host.maintain()
    assert 0 < backed() < 3 * ONE_CONTEXT
    assert driver.loaded() == "a"
    machine.available = 0
    driver.host.maintain()
    assert (backed(), driver.loaded()) == (0, "")


@pytest.mark.usefixtures("eager_housekeeping")
def test_weights_that_cannot_be_read_again_fail_only_their_own_requests(start, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    driver, other = start(folder=copy, unload_after_idle=1e-9), start()
    driver.host.add_model("b", other.settings, other.files)
    driver.host.maintain()
    (copy / "model.safetensors").write_bytes(b"")
    failing, fine = driver.add("a", 10, 5), driver.add("b", 10, 5)
    driver.run()
    assert (driver.reasons[failing], driver.reasons[fine]) == ("error", "length")
    assert "cannot load a again" in driver.causes[failing]
