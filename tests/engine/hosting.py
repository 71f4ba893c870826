"""Small models and a driver, for tests of the host."""

import itertools
import threading
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np

from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.core import EngineCore
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.pooling_params import PoolingParams
from ebbtide.request import EngineRequest, PoolingRequest
from ebbtide.sampling_params import SamplingParams
from ebbtide.weights.files import locate_model
from tests.checkpoints import write_checkpoint

KV_BYTES_PER_TOKEN = 16 * 1024  # of the model below: 128 tokens to a page of 2 MiB
STATE_BYTES = 7 * 256 * 256 * 4  # of the hybrid below, without its convolution and its drafts


def write_kv_heavy_model(folder, **changes):
    """Little arithmetic, and KV enough for memory to matter."""
    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    shape |= {"hidden_size": 32, "num_hidden_layers": 4}
    return write_checkpoint(folder, **shape | changes)


def write_state_heavy_model(folder):
    """A hybrid with an MTP head, whose state takes most of a page."""
    from tests.mtp_heads import save_with_head  # it is slow to import

    heads = {"linear_num_value_heads": 7, "linear_num_key_heads": 1}
    heads |= {"linear_value_head_dim": 256, "linear_key_head_dim": 256}
    return save_with_head(folder, "qwen3_5", num_hidden_layers=2, **heads)


class FakeMachine(HostLimits):
    def __init__(self, total=8 << 30, available=6 << 30):
        self.total, self.available = total, available
        self.resident_bytes = 0

    def resident(self):
        return self.resident_bytes

    def memory(self):
        return HostMemory(self.total, self.available)


class Gate:
    """While it is entered, another thread that calls this method is held."""

    def __init__(self, owner, name):
        self._reached, self._opened = threading.Event(), threading.Event()
        self.is_reached = self._reached.is_set
        real = getattr(owner, name)

        def held(*args):
            assert threading.current_thread() is not threading.main_thread()
            self._reached.set()
            self._opened.wait()
            return real(*args)

        self._patch = mock.patch.object(owner, name, held)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()
        self._opened.set()


class Driver:
    """Steps a host, checks the limit at every step, and collects what comes out."""

    def __init__(self, folder, names="a", *, serving=False, machine=None, **keywords):
        defaults = {"num_threads": 1, "max_num_batched_tokens": 128, "max_num_seqs": 16}
        self.settings = EngineSettings.from_keywords(str(folder), **defaults | keywords)
        self.files = locate_model(self.settings.model, with_weights=True)
        self.host = EngineCore(self.settings, serving=serving, limits=machine or FakeMachine())
        try:
            added = self.host.add_models(dict.fromkeys(names, (self.settings, self.files)))
        except BaseException:
            self.host.close()
            raise
        self.limits = {name: model.limits for name, model in added.items()}
        self.tokens = defaultdict(list)
        self.reasons = {}  # in the order of finishing
        self.causes = {}
        self.cached = {}
        self.pooled = defaultdict(list)
        self._widths = {}
        self._ended = set()
        self._ids = itertools.count()

    def leave_for_kv(self, kv_bytes, loaded=None):
        """Sets the limit to what `loaded` models need, or all of them, and that much more."""
        plan = self.host.plan
        kept = replace(plan, models=plan.models[:loaded])
        limit = sum(plan.shared.values()) + sum(model.loaded_bytes for model in kept.models)
        return self.host.set_memory_limit(limit + kv_bytes)

    def add(self, model, prompt_len, max_tokens, prompt_seed=0, adapter=None, **params):
        prompt = np.random.default_rng(prompt_seed).integers(3, 200, prompt_len, np.int32)
        sampling = SamplingParams(max_tokens=max_tokens, **{"temperature": 0.0} | params)
        request = EngineRequest(next(self._ids), prompt, sampling, adapter=adapter)
        self.host.add(model, request)
        return request.request_id

    def join(self, name, folder, **keywords):
        """Adds a model that has settings of its own."""
        settings = self.settings.for_another_model({"model": str(folder), **keywords})
        self.limits[name] = self.host.add_model(name, settings).limits

    def pool(self, model, inputs, task=None, token_types=None, priority=0, group=None, **params):
        params = PoolingParams(task=task, **params).resolved(self.limits[model].pooling)
        lengths = np.array([len(each) for each in inputs], np.int32)
        types = token_types and np.concatenate(token_types)
        request_id = next(self._ids)
        arrays = np.concatenate(inputs), lengths
        self.host.add(model, PoolingRequest(request_id, *arrays, params, types, 0, priority, group))
        self._widths[request_id] = params.dimensions
        return request_id

    def rows(self, request_id):
        return np.concatenate([at.rows(self._widths[request_id]) for at in self.pooled[request_id]])

    def step(self):
        for outputs in self.host.step():
            for started in outputs.started:
                self.cached[started.request_id] = started.num_cached_tokens
            for request_id, token in zip(outputs.request_ids, outputs.token_ids, strict=True):
                self.tokens[int(request_id)].append(int(token))
            for part in outputs.pooled:
                assert part.request_id not in self.reasons
                self.pooled[part.request_id].append(part)
            for finished in outputs.finished:
                assert (finished.request_id, finished.choice) not in self._ended
                self._ended.add((finished.request_id, finished.choice))
                self.reasons[finished.request_id] = finished.reason
                self.causes[finished.request_id] = finished.stop_reason
        stats = self.host.stats()
        assert stats.charged <= stats.limit

    def run(self, until=lambda: False, most_steps=20_000):
        for _ in range(most_steps):
            if until() or not self.host.has_work:
                return
            self.step()
        raise AssertionError(f"still not done after {most_steps} steps")

    def model(self, name="a"):
        return self.host.stats().models[name]

    def loaded(self):
        return "".join(name for name, model in self.host.stats().models.items() if model.loaded)
