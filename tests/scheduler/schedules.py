"""Random requests, settings and disturbances, on none of which an answer may depend."""

import numpy as np
from hypothesis import strategies as st

from tests.scheduler.toy import EOS, prompt, request

MAX_MODEL_LEN = 128


@st.composite
def requests(draw, vocab_size, **extra_params):
    """Up to eight, most of which share a prefix with another."""
    made = []
    for request_id in range(draw(st.integers(2, 8))):
        shared = prompt(
            draw(st.sampled_from([0, 15, 16, 33, 64])), draw(st.integers(0, 1)), vocab_size
        )
        own = prompt(draw(st.integers(0 if len(shared) else 1, 24)), 10 + request_id, vocab_size)
        max_tokens = draw(st.sampled_from([0, 1, 2, 9, 20, 40]))
        params = {
            "max_tokens": max_tokens,
            "min_tokens": min(max_tokens, draw(st.sampled_from([0, 0, 5]))),
            "eos": draw(st.sampled_from([(), (EOS,)])),
            "stop_token_ids": draw(st.sampled_from([[], [], [7, 12]])),
            "logprobs": draw(st.sampled_from([None, 0, 3])),
            "prompt_logprobs": draw(st.sampled_from([None, None, None, 0, 2])),
            "priority": draw(st.integers(-1, 1)),
            "group": draw(st.sampled_from([None, 0, 0, request_id])),
            "salt": draw(st.sampled_from([None, None, None, "salt"])),
            "checkpoints": draw(st.sampled_from([(), (len(shared),), (20, len(shared) + 9)])),
        }
        if draw(st.integers(0, 5)) == 5:
            width = draw(st.integers(1, 4))
            params |= {"beam": (width, 1.0), "n": draw(st.integers(1, width))}
        else:
            params |= {
                "n": draw(st.sampled_from([1, 1, 2, 5])),
                "temperature": draw(st.sampled_from([0, 1.0])),
                "seed": draw(st.integers(0, 3)),
                "frequency_penalty": draw(st.sampled_from([0, 0.7])),
            }
            params |= {name: draw(values) for name, values in extra_params.items()}
        made.append(request(request_id, np.concatenate([shared, own]), **params))
    return made


@st.composite
def scheduler_settings(draw):
    chunked = draw(st.sampled_from([True, True, True, False]))
    budgets = [1, 7, 16, 50, 300] if chunked else [MAX_MODEL_LEN, 300]
    return {
        "max_num_seqs": draw(st.sampled_from([16, 6, 3, 1])),
        "max_num_batched_tokens": draw(st.sampled_from(budgets[::-1])),
        "target_step_seconds": draw(st.sampled_from([0, 0.05, 0, 0.5])),
        "long_prefill_token_threshold": draw(st.sampled_from([0, 0, 0, 1, 12])),
        "enable_chunked_prefill": chunked,
        "scheduling_policy": draw(st.sampled_from(["fcfs", "priority"])),
        "preemption_mode": draw(st.sampled_from(["recompute", "swap"])),
        "num_lookahead_slots": draw(st.sampled_from([0, 5, 20])),
        "num_scheduler_steps": draw(st.sampled_from([1, 3, 8])),
        "multi_step_stream_outputs": draw(st.booleans()),
    }


def disturb(driver, made, seed, aborts=False):
    """Runs the requests with random arrivals, preemptions and so on. Returns the ids aborted."""
    random = np.random.default_rng(seed)
    engine, coming, aborted = driver.engine, list(made), set()
    for _ in range(150):
        while coming and random.random() < 0.6:
            engine.add(coming.pop(0))
        event = random.integers(60)
        if event < 3:
            engine.preempt_one()
        elif event == 3:
            engine.preempt_all()
            assert driver.blocks.live_blocks == 0
        elif event == 4:
            engine.reset_prefix_cache()
        elif event == 5:
            engine.drop_swapped()
        elif event < 10:
            engine.trim()
        elif event < 13 and aborts:
            request_id = int(random.integers(len(made)))
            aborted.add(request_id)
            engine.abort(request_id)
        elif event >= 50 and driver.blocks.disk is not None:
            driver.blocks.flush(60 * (event % 2))
            driver.blocks.pools[0].ledger.give_back(1 << 40)  # all that is only cached
        driver.step()
        assert not engine.stalled
    driver.run(*coming)
    return aborted
