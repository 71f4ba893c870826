"""Messages arrive whole and in order, however the socket cuts them, and nobody ever blocks."""

import socket

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.engine_core.messages import Add, Command
from ebbtide.platform.channel import Channel
from ebbtide.request import EngineRequest
from ebbtide.sampling_params import SamplingParams


@given(st.lists(st.tuples(st.sampled_from([0, 1, 1000, 300_000]), st.booleans()), max_size=8))
@settings(max_examples=25)
def test_messages_survive_a_reader_that_lags(sends):
    near, far = socket.socketpair()
    sender, receiver = Channel(near, list[Command]), Channel(far, list[Command])
    params = SamplingParams(seed=2**64 - 1, logit_bias={3: -1.5}, stop="é")
    received = []
    for index, (length, reads_now) in enumerate(sends):
        sender.send([Add("model", EngineRequest(index, np.arange(length, dtype=np.int32), params))])
        sender.flush()
        if reads_now:
            received += receiver.receive()
    while len(received) < len(sends):
        sender.flush()
        received += receiver.receive()
    near.close()
    with far, pytest.raises(EOFError):
        receiver.receive()

    for index, ([command], (length, _)) in enumerate(zip(received, sends, strict=True)):
        assert (command.request.request_id, command.request.params) == (index, params)
        assert command.request.prompt_token_ids.dtype == np.int32
        assert np.array_equal(command.request.prompt_token_ids, np.arange(length))
