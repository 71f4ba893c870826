"""The lengths and latencies of one model's requests, as its callers see them."""

from collections import Counter

from ebbtide.metrics.engine import Histogram
from ebbtide.serving.output_processor import RequestState
from ebbtide.serving.pooling.results import PoolingState

# vLLM's buckets, in seconds: dashboards sum histograms over servers, which needs equal bounds.
_FIRST_TOKEN_BOUNDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5),
    *(10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0),
)
_TOKEN_BOUNDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5),
    *(10.0, 20.0, 40.0, 80.0),
)
_REQUEST_BOUNDS = (
    *(0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0),
    *(120.0, 240.0, 480.0, 960.0, 1920.0, 7680.0),
)
_CHOICES_BOUNDS = (1.0, 2.0, 5.0, 10.0, 20.0)


class RequestStats:
    def __init__(self, max_model_len: int) -> None:
        steps = (digit * 10.0**power for power in range(9) for digit in (1, 2, 5))
        length_bounds = tuple(step for step in steps if step <= max_model_len)
        self.first_token = Histogram.empty(_FIRST_TOKEN_BOUNDS)
        self.between_tokens = Histogram.empty(_TOKEN_BOUNDS)
        self.per_output_token = Histogram.empty(_TOKEN_BOUNDS)
        self.end_to_end = Histogram.empty(_REQUEST_BOUNDS)
        self.queue = Histogram.empty(_REQUEST_BOUNDS)
        self.prefill = Histogram.empty(_REQUEST_BOUNDS)
        self.decode = Histogram.empty(_REQUEST_BOUNDS)
        self.inference = Histogram.empty(_REQUEST_BOUNDS)
        self.prompt_tokens = Histogram.empty(length_bounds)
        self.generation_tokens = Histogram.empty(length_bounds)
        self.longest_choice_tokens = Histogram.empty(length_bounds)
        self.max_tokens = Histogram.empty(length_bounds)
        self.choices = Histogram.empty(_CHOICES_BOUNDS)
        self.finished_choices = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})

    def record_finish(self, state: RequestState, arrival: float, end: float) -> None:
        request, times, choices = state.request, state.metrics, state.request.params.n
        self.end_to_end.observe(end - arrival)
        self.prompt_tokens.observe(len(request.prompt_token_ids))
        self.generation_tokens.observe(times.num_generation_tokens)
        self.longest_choice_tokens.observe(state.num_tokens_of_longest_choice)
        self.max_tokens.observe(request.params.max_tokens or 0)
        self.choices.observe(choices)
        if not times.scheduled_ts:
            return
        first_token = times.first_token_ts or end
        self.queue.observe(times.scheduled_ts - arrival)
        self.prefill.observe(first_token - times.scheduled_ts)
        self.decode.observe(end - first_token)
        self.inference.observe(end - times.scheduled_ts)
        later_tokens = times.num_generation_tokens / choices - 1
        if later_tokens > 0:
            self.per_output_token.observe((end - first_token) / later_tokens)

    def record_pooled(self, state: PoolingState, arrival: float, end: float) -> None:
        """Times count once for a request. Lengths and endings count for each of its inputs."""
        assert state.end is not None
        self.finished_choices[state.end.reason] += state.num_inputs
        self.end_to_end.observe(end - arrival)
        for length in state.lengths.data:
            self.prompt_tokens.observe(length)
        if state.scheduled_time:
            self.queue.observe(state.scheduled_time - arrival)
            self.prefill.observe(end - state.scheduled_time)
            self.inference.observe(end - state.scheduled_time)
