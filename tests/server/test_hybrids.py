"""A served model with recurrent state."""

from tests.families import save_family
from tests.server.servers import Server


def test_hits_and_checkpoints_show_in_the_usage_and_the_metrics(tmp_path):
    folder = save_family(tmp_path / "model", "qwen3_5")
    with Server(tmp_path, folder, "--served-model-name", "tiny", "--num-threads", 1) as server:
        server.ready()
        replies = [
            server.complete(prompt=100 * [5] + 60 * [last], max_tokens=1) for last in (6, 7, 8)
        ]
        details = [reply.json["usage"]["prompt_tokens_details"] for reply in replies]
        assert [each["cached_tokens"] for each in details] == [0, 0, 96]
        server.wait_until_idle()
        assert server.metric("ebbtide:checkpoint_missed_tokens_total", model_name="tiny") == 96
        assert server.metric("ebbtide:state_checkpoints") == 4
        assert server.metric("ebbtide:states_live") == 0
        assert server.metric("ebbtide:state_size_bytes") > 2 * 6 * 12 * 20 * 4
