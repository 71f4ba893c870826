"""Ray's pool batches by what its engines run at once, and not by the setting's usual default."""

import logging
from datetime import datetime

import pytest

from ebbtide import LLM
from ebbtide.batch.settings import settings_from_keywords
from ebbtide.cluster.jobs import engine_pool
from ebbtide.cluster.shares import Share
from ebbtide.types.sizes import GIB
from tests.backends.cuda.stand_in import stand_in  # noqa: F401 (a fixture)


@pytest.mark.parametrize(("gibibytes", "expected"), [(80, 1024), (24, 256)])
def test_a_node_answers_with_the_batch_of_its_gpu(
    request, monkeypatch, caplog, tiny_llama, gibibytes, expected
):
    request.getfixturevalue("stand_in")["total"] = gibibytes * GIB
    caplog.set_level(logging.INFO, "ebbtide")  # which puts the level back afterwards
    node = {"CPU": 8, "GPU": 1}
    monkeypatch.setattr(engine_pool, "own_node", lambda: node)
    settings = settings_from_keywords({"model": tiny_llama})
    share = Share.of(settings.cluster, settings.models[0], [node])
    plan = engine_pool.PoolPlan(settings, share, None, datetime.now())
    assert engine_pool._max_num_seqs_on_node(plan) == expected


def test_the_driver_asks_a_node_and_gets_its_answer_or_its_error(ray_cluster, tiny_llama):
    printed = ray_cluster.python(
        """
        import sys
        from datetime import datetime
        import ray
        from ebbtide import SettingsError
        from ebbtide.batch.settings import settings_from_keywords
        from ebbtide.cluster.jobs.engine_pool import PoolPlan
        from ebbtide.cluster.shares import Share

        def batch_rows(**keywords):
            settings = settings_from_keywords({"model": sys.argv[1], **keywords})
            return PoolPlan(settings, Share(1, 1, 0), None, datetime.now()).batch_rows

        ray.init()
        try:
            batch_rows(memory_limit="20MiB")
        except SettingsError as error:
            print(len(str(error).splitlines()), batch_rows(preset="offline", num_threads=1))
        """,
        tiny_llama,
    )
    with LLM(tiny_llama, preset="offline", num_threads=1) as llm:
        expected = llm.settings["max_num_seqs"]
    assert expected != 128
    assert printed.splitlines()[-1] == f"1 {expected}"
