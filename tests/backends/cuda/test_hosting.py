"""Models in a host on the CUDA backend: the plan, the trial run, many models, sleep and swap."""

import copy
import logging
import weakref
from contextlib import ExitStack, closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cuda import device as devices
from ebbtide.backends.cuda.allocator import Allocator, GpuAllocator, Held
from ebbtide.backends.cuda.discovery import STAND_IN_VARIABLE, find_gpu
from ebbtide.backends.cuda.runner import CudaRunner
from ebbtide.cli import main
from ebbtide.types.errors import InvalidRequestError, ModelLoadError, SettingsError
from ebbtide.types.sizes import GIB, KIB, MIB
from tests.backends.cuda.stand_in import ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.hosting import Driver
from tests.engine.test_images import CAT, DOG, ImageDriver
from tests.families import reference_model, save_model
from tests.pictures import png_claiming
from tests.vision_checkpoints import save_vision_family

SHAPES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "max_model_len": 128}
SMALL |= {"speculative_config": "off"}
needs_stand_in = pytest.mark.skipif(ON_GPU, reason="the kernels cannot run on both in one process")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **SHAPES, **HEADS)


@pytest.fixture
def hosting(gpu, folder, request, monkeypatch):
    """The interpreter is slow, so there the worst case is left to the runner's tests."""
    if not ON_GPU:
        request.getfixturevalue("stand_in")["granularity"] = 4 * KIB  # four blocks to a page
        monkeypatch.setattr(CudaRunner, "run_worst_case", lambda runner: None)
    with ExitStack() as hosts:

        def start(names="a", **keywords):
            # An earlier host would map spare pages in the background, during this one's trial.
            hosts.close()
            driver = Driver(
                folder, names, device="cuda", **{"num_threads": None} | SMALL | keywords
            )
            hosts.enter_context(closing(driver.host))
            return driver

        yield start


def backed(driver, name):
    return sum(size for state, size in driver.model(name).kv_pages.items() if state != "unbacked")


def test_two_models_answer_the_same_after_sleep(hosting):
    driver = hosting("ab")
    assert driver.loaded() == "ab"
    first = driver.add("a", 20, 1)
    driver.run()
    context = driver.host._backend._device.context
    free, kv = context.memory_info()[0], backed(driver, "a")
    assert kv > 0

    tensors = weakref.ref(driver.host._models["a"]._runners[0].inner._stepper)
    driver.host.sleep(level=1)
    assert tensors() is None  # with no collection: the host freezes what a load has made
    assert (driver.loaded(), backed(driver, "a"), backed(driver, "b")) == ("", 0, 0)
    assert context.memory_info()[0] - free >= kv
    driver.host.wake_up()
    again = [driver.add(name, 20, 1) for name in "ab"]
    driver.run()
    assert [driver.tokens[each] for each in again] == [driver.tokens[first]] * 2
    assert len(driver.tokens[first]) == 1


def test_a_swapped_sequence_goes_on_as_it_would_have(hosting):
    driver = hosting(preemption_mode="swap", enable_prefix_caching=False)
    plain = driver.add("a", 20, 3)
    driver.run()
    swapped = driver.add("a", 20, 3)
    driver.run(until=lambda: driver.tokens[swapped])
    model = driver.host._models["a"]
    model.engine.preempt_all()
    assert model.blocks._store.swap_used > 0
    driver.run()
    assert driver.tokens[swapped] == driver.tokens[plain]
    assert model.blocks._store.swap_used == 0


@pytest.mark.usefixtures("hosting")
def test_an_llm_made_in_its_callers_torch_modes_agrees_with_transformers(folder):
    """It loads on this thread and steps on another, and its KV lies in the driver's pages."""
    with torch.inference_mode(), torch.autocast("cuda" if ON_GPU else "cpu", torch.bfloat16):
        llm = LLM(folder, device="cuda", dtype="half", **SMALL)
    prompt = list(range(3, 20))
    with llm:
        params = SamplingParams(max_tokens=2, ignore_eos=True, logprobs=0, seed=0)
        (drawn,) = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = reference(torch.tensor([[*prompt, *drawn.token_ids]])).logits[0, -3:-1]
    expected = logits.log_softmax(-1)[[0, 1], list(drawn.token_ids)].tolist()
    pairs = zip(drawn.logprobs, drawn.token_ids, strict=True)
    assert [each[token].logprob for each, token in pairs] == pytest.approx(expected, abs=0.06)


def test_a_server_caps_torch_at_what_its_loaded_models_are_charged(hosting, monkeypatch):
    kind = GpuAllocator if ON_GPU else Allocator
    shares, set_cap = [], kind.set_cap
    monkeypatch.setattr(kind, "set_cap", lambda *given: shares.append(given[1]) or set_cap(*given))
    hosting().host.close()
    assert shares == []  # the process is the user's

    driver = hosting("ab", serving=True, memory_limit="6GiB")
    host, plan = driver.host, driver.host.plan
    awake = shares[-1]
    assert max(shares) * plan.gpu.total <= plan.limit
    assert awake * plan.gpu.total <= plan.non_kv_bytes
    if ON_GPU:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(plan.non_kv_bytes, dtype=torch.uint8, device="cuda")
    host.sleep()
    assert (awake - shares[-1]) * plan.gpu.total > sum(model.weights for model in plan.models)
    host.wake_up()
    assert shares[-1] == awake
    request = driver.add("b", 4, 1)
    driver.run()
    assert driver.reasons[request] == "length"
    host.close()
    assert shares[-1] == 1


@needs_stand_in
class TestThePlan:
    @pytest.fixture
    def trial_takes(self, stand_in, monkeypatch):
        """Makes each trial run take memory that only the driver knows of."""
        runs = []

        def take(num_bytes):
            def run(runner):
                runs.append(stand_in["used"])
                stand_in["elsewhere"] += num_bytes

            monkeypatch.setattr(CudaRunner, "run_worst_case", run)
            return runs

        return take

    def test_the_limit_is_a_share_of_the_gpu_less_what_others_hold(self, hosting, stand_in, caplog):
        stand_in["elsewhere"] = 4 * GIB - stand_in["used"]
        assert hosting(gpu_memory_utilization=0.5).host.plan.limit == 4 * GIB
        assert "lowered" not in caplog.text
        plan = hosting(gpu_memory_utilization=0.9).host.plan
        # Up to 1 GiB of what is in use may be this process's own context, and is charged as such.
        assert plan.limit == pytest.approx(5 * GIB, abs=MIB)
        assert plan.limit - plan.shared["runtime"] < 4 * GIB
        assert "lowered from 7,372.8 MiB" in caplog.text

    def test_what_the_trial_took_comes_out_of_the_kv_cache(self, hosting, trial_takes, stand_in):
        idle = hosting(memory_limit="4GiB").host.plan
        trial_takes(500 * MIB)
        driver = hosting(memory_limit="4GiB")
        plan = driver.host.plan
        assert idle.kv_bytes - plan.kv_bytes == pytest.approx(500 * MIB, abs=20 * MIB)
        assert driver.host.stats().charged >= plan.non_kv_bytes > 500 * MIB
        assert any("as measured" in line for line in plan.table())

    def test_a_model_that_outgrows_its_estimate_gets_a_shorter_context(
        self, hosting, trial_takes, stand_in
    ):
        runs = trial_takes(GIB)
        stand_in["elsewhere"] = 2 * GIB  # so that the context counts as the same size both times
        roomy = hosting(max_model_len=None)
        assert roomy.limits["a"].max_model_len == 1024
        driver = hosting(max_model_len=None, memory_limit=roomy.host.plan.non_kv_bytes + 32 * KIB)
        assert 512 <= driver.limits["a"].max_model_len < 1024
        assert (len(runs), driver.loaded()) == (2, "a")

    def test_or_is_refused_with_the_limit_that_would_do(self, hosting, trial_takes):
        runs = trial_takes(GIB)
        with pytest.raises(SettingsError, match=r"does not fit .* --memory-limit 14\d\dMiB"):
            hosting(memory_limit="1300MiB")
        assert len(runs) == 1

    def test_a_static_cache_is_mapped_after_the_trial(self, hosting, trial_takes, stand_in):
        runs = trial_takes(0)
        before = stand_in["used"]
        driver = hosting(elastic_kv=False, kv_cache_memory_bytes="64KiB")
        assert runs[0] - before == 4 * KIB  # the page for padding
        assert stand_in["used"] - runs[0] == backed(driver, "a") == 64 * KIB

    def test_a_draft_model_is_tried_out_and_sleeps_with_its_target(
        self, hosting, trial_takes, folder
    ):
        runs = trial_takes(100 * MIB)
        draft = {"model": str(folder), "num_speculative_tokens": 2}
        driver = hosting(speculative_config=draft, elastic_kv=False, kv_cache_memory_bytes="64KiB")
        (needs,) = driver.host.plan.models
        assert len(runs) == 2
        assert needs.loaded_bytes == pytest.approx(200 * MIB, abs=10 * MIB)
        assert backed(driver, "a") == 64 * KIB
        driver.host.sleep()
        assert backed(driver, "a") == 0

    def test_models_that_do_not_fit_together_are_tried_out_in_turn(self, hosting, trial_takes):
        runs = trial_takes(500 * MIB)
        driver = hosting("ab", memory_limit="1300MiB")
        assert (len(runs), driver.loaded()) == (2, "b")
        assert driver.host.plan.takes_turns
        assert driver.host.stats().charged <= 1300 * MIB

    def test_requests_borrow_from_the_host_and_not_from_the_gpu(self, hosting):
        host = hosting(serving=True, host_memory_limit="4GiB", memory_limit="2GiB").host
        charged = host.stats().shared_memory
        host.budget.ask_lease(8 * GIB)
        assert 900 * MIB < host.budget.lease.granted < GIB
        assert host.stats().shared_memory == charged
        with pytest.raises(SettingsError, match=r"host-memory-limit .* lower --swap-space"):
            hosting(host_memory_limit="4GiB", preemption_mode="swap")

    @pytest.mark.parametrize(("total", "expected"), [(80, (1024, 8192)), (24, (256, 2048))])
    def test_the_defaults_suit_the_gpu(self, hosting, stand_in, total, expected):
        stand_in["total"] = total * GIB
        driver = hosting(max_num_seqs=None, max_num_batched_tokens=None, num_gpu_blocks_override=64)
        assert (
            driver.limits["a"].max_num_seqs,
            driver.host.plan.models[0].token_budget,
        ) == expected

    def test_settings_reach_the_runner_or_are_refused(self, hosting, monkeypatch, folder):
        seen, construct = [], CudaRunner.__init__
        monkeypatch.setattr(
            CudaRunner,
            "__init__",
            lambda *given, **keywords: seen.append(keywords) or construct(*given, **keywords),
        )
        draft = {"model": str(folder), "num_speculative_tokens": 2}
        hosting(
            dtype="half", enforce_eager=True, max_seq_len_to_capture=77, speculative_config=draft
        )
        names = ("dtype", "enforce_eager", "max_seq_len_to_capture")
        assert [[each[name] for name in names] for each in seen] == [[torch.float16, True, 77]] * 2

    def test_the_kv_cache_has_the_type_of_the_weights(self, hosting, caplog):
        hosting(kv_cache_dtype="float16")
        assert "kv_cache_dtype has no effect" in caplog.text

    @pytest.mark.usefixtures("hosting")
    def test_float16_is_refused_for_a_family_that_overflows_it(self, tmp_path):
        gemma = save_model(reference_model("gemma2"), tmp_path)
        with pytest.raises(SettingsError, match="can overflow float16"):
            Driver(gemma, device="cuda", dtype="half")


@needs_stand_in
class TestWhenAnotherProgramTakesTheMemory:
    def test_pages_that_are_refused_come_from_another_models_cache(self, hosting, stand_in):
        driver = hosting("ab")
        driver.add("b", 20, 1)
        driver.run()
        with driver.host.budget.ledger.paused():
            for pool in driver.host._models["a"].blocks.pools:
                pool.sleep()
                pool.wake()
            stand_in["elsewhere"] = stand_in["total"] - stand_in["used"]
            asked = stand_in["cuMemGetInfo_v2"]
            request = driver.add("a", 20, 1)
            driver.run()
        assert driver.reasons[request] == "length"
        assert stand_in["cuMemGetInfo_v2"] == asked

    @pytest.mark.parametrize(
        "error",
        [
            torch.OutOfMemoryError("CUDA out of memory.\nAnd more lines."),
            RuntimeError("Triton Error [CUDA]: out of memory"),
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"),
        ],
    )
    def test_a_step_fails_its_requests_and_a_load_gives_one_line(self, hosting, monkeypatch, error):
        def run_out(*arguments):
            raise copy.copy(error)

        driver = hosting()
        monkeypatch.setattr(CudaRunner, "submit", run_out)
        request = driver.add("a", 4, 1)
        driver.run()
        assert driver.reasons[request] == "error"
        assert "the GPU is out of memory" in driver.causes[request]
        monkeypatch.setattr(CudaRunner, "load_weights", run_out)
        with pytest.raises(ModelLoadError, match=r"^cannot load [^\n]*out of memory[^\n]*$"):
            hosting()


@needs_stand_in
def test_the_fence_is_behind_every_step(hosting, stand_in, monkeypatch):
    submit = CudaRunner.submit

    def submit_and_stay_unfinished(runner, batch):
        submit(runner, batch)
        block = int(batch.tables.blocks[0][batch.slots[0], 0])
        stand_in.launch(
            driver.host._models["a"].blocks._store._backings[0].address + block * KIB, KIB
        )

    driver = hosting()
    monkeypatch.setattr(CudaRunner, "submit", submit_and_stay_unfinished)
    driver.add("a", 4, 1)
    driver.run()
    driver.host.reset_prefix_cache()
    assert driver.host.budget.ledger.give_back(GIB) > 0  # the fixture looks for a breach


@pytest.mark.parametrize(("second_peak", "step"), [(162, 50), (190, 70)])
def test_a_measurement_counts_torchs_peak_and_what_lies_outside_it(
    stand_in, monkeypatch, second_peak, step
):
    peaks = [162, second_peak]  # a step's tensors may not fit in the piece that was held for them

    class Scripted(Allocator):
        now = peak = Held(10 * MIB, 20 * MIB)

        def change(self, allocated, reserved):
            stand_in["elsewhere"] += reserved * MIB - self.now.reserved
            self.now = Held(allocated * MIB, reserved * MIB)
            self.peak = Held(*map(max, self.peak, self.now))

        def held(self):
            return self.now

        def take_peak(self):
            peak, self.peak = self.peak, self.now
            return peak

    def load():
        device.allocator.change(110, 120)
        stand_in["elsewhere"] += 7 * MIB  # graphs

    def run():
        device.allocator.change(150, peaks.pop(0))
        device.allocator.change(110, 120)

    monkeypatch.setattr(devices, "Allocator", Scripted)
    device = devices.OpenGpu(find_gpu("cuda"))
    assert device.measure(load, run) == ((100 + step + 7) * MIB, step * MIB, 7 * MIB)


def test_a_plan_can_be_made_for_a_gpu_elsewhere(folder, monkeypatch, capsys):
    monkeypatch.setenv(STAND_IN_VARIABLE, "libabsent.so.1")
    monkeypatch.setattr(logging.getLogger("ebbtide"), "handlers", [])
    command = ["plan", str(folder), "--device", "cuda"]
    assert main(command) != 0
    assert "give a size: --memory-limit" in capsys.readouterr().err
    assert main([*command, "--memory-limit", "72GiB"]) == 0
    printed = capsys.readouterr().out
    assert "a limit of 72.0 GiB on another machine's GPU" in printed
    assert "8,192 tokens a step" in printed
    assert "Host memory" in printed


def test_a_gpus_settings_get_a_notice_on_the_cpu(folder, caplog):
    keywords = {
        "device": "cpu",
        "dtype": "half",
        "enforce_eager": True,
        "max_seq_len_to_capture": 9,
    }
    Driver(folder, **keywords).host.close()
    noticed = [line.split()[0] for line in caplog.messages if "has no effect" in line]
    assert noticed == ["enforce_eager", "max_seq_len_to_capture"]
    with pytest.raises(SettingsError, match="is for a GPU"):
        Driver(folder, device="cpu", host_memory_limit="1GiB")


@pytest.mark.usefixtures("hosting")
def test_an_images_pixels_and_encodings_count_against_the_hosts_limit(tmp_path):
    one_layer = {"num_hidden_layers": 1}
    folder = save_vision_family(tmp_path, "gemma3", text=one_layer, vision=one_layer)
    settings = SMALL | {"num_threads": None, "device": "cuda", "enforce_eager": True}
    driver = ImageDriver(folder, host_memory_limit="4GiB", **settings)
    with closing(driver.host):
        model, plan = driver.host._models["a"], driver.host.plan
        cache = model.images
        assert 512 * MIB < plan.host_room_for_images == cache.host_room() < 768 * MIB
        assert plan.lease(8 * GIB).granted + plan.host_room_for_images < GIB + 16 * MIB
        with pytest.raises(InvalidRequestError, match=r"needs .* --host-memory-limit"):
            driver.ask(png_claiming(16_000, 16_000))

        assert driver.answer(CAT, max_tokens=1)[2] == 1
        encoding = cache.host_bytes
        assert encoding > 0 == driver.image_memory()[1]
        # With room for one image's work alone, the idle encoding gives way to the next.
        request = driver.ask(DOG, max_tokens=1)
        (image,) = model.engine._scheduler.committer.requests[request].source.images
        size = cache._tower.size_of(image.file, image.preprocessing)
        cache.host_room = lambda: size.on_host
        driver.run()
        assert (driver.reasons[request], cache.host_bytes) == ("length", encoding)
