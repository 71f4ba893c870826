"""Tensor-parallel ranks that Ray places."""

from tests.cluster.sandbox import ROOT

PROGRAM = """
import sys
import psutil, ray
from ebbtide import LLM, SamplingParams
from ebbtide.distributed import ray_ranks as ranks
from ebbtide.distributed.messages import Seat
from ebbtide.types.errors import EngineDeadError, SettingsError
from tests.distributed.ranks import has_ended, rank_processes
from tests.server.servers import wait_until

model, keeper, is_isolated = sys.argv[1], psutil.Process(int(sys.argv[2])), sys.argv[3] == "True"
ON_RAY = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}

def answer(llm):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    return llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].token_ids

def addresses(process):
    return {each.laddr.ip.removeprefix("::ffff:") for each in process.net_connections()}

with LLM(model) as llm:
    expected = answer(llm)

# It joins the cluster itself, and the rank runs on the other node.
with LLM(model, **ON_RAY) as llm:
    assert answer(llm) == expected
    (rank,) = rank_processes(keeper)
    assert addresses(rank) == {"127.0.0.1"}
    groups = ray.util.placement_group_table().values()
    (group,) = (each for each in groups if each["state"] == "CREATED")
    assert len(set(group["bundles_to_node_id"].values())) == 2
wait_until(lambda: has_ended(rank))
assert not ray.is_initialized()

ray.init()
ranks._PLACING_SECONDS = 0.2
try:
    LLM(model, num_threads=64, **ON_RAY)
    raise AssertionError("it was placed")
except SettingsError as error:
    assert "no room for 2 ranks of 32 CPU each" in str(error), error
ranks._PLACING_SECONDS = 120

# As on two machines. torch's store looks up its clients' names, which must reach no resolver.
if is_isolated:
    ranks._seats = lambda places: [Seat("127.0.0.2", "cpu"), Seat("127.0.0.3", "cpu")]
with LLM(model, **ON_RAY) as llm:
    assert answer(llm) == expected
    (rank,) = rank_processes(keeper)
    if is_isolated:
        assert "127.0.0.3" in addresses(rank)
        assert "on each machine, with up to 1 of the 2 ranks" in llm._client.core.plan.table()[0]
    rank.parent().kill()  # its actor, as when a node is drained
    wait_until(lambda: has_ended(rank))
    try:
        answer(llm)
        raise AssertionError("it answered")
    except EngineDeadError as error:
        assert "rank 1" in str(error) and "actor or its node is gone" in str(error), error
wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])
"""


def test_ranks_on_ray_answer_as_one_does_and_give_back_what_they_held(ray_cluster, tiny_llama):
    arguments = tiny_llama, ray_cluster.keeper.pid, ray_cluster.is_isolated
    ray_cluster.python(PROGRAM, *arguments, cwd=ROOT)
