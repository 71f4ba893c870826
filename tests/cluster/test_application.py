"""The Ray Serve application, deployed by `serve run` from the manual's own config file."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest
import yaml

from tests.cluster.sandbox import PATIENCE, ROOT
from tests.cluster.servers import engines_below, processes_with
from tests.server.servers import wait_until

# It runs inside the sandbox, where Serve's proxy can be reached.
CLIENT = """
    import json, sys
    from tests.cluster.sandbox import PATIENCE
    from tests.server.servers import Server, text_of, wait_until

    class Proxy(Server):
        def __init__(self):
            self.url, self.tls = f"http://127.0.0.1:{sys.argv[1]}", None
            self.headers = {"Authorization": "Bearer open-sesame"}

        def send(self, method, path, *rest):
            return super().send(method, "/llm" + path, *rest)

    def is_up():
        try:
            return server.get("/health").status == 200
        except ConnectionError:
            return False

    server = Proxy()
    wait_until(is_up, patience=PATIENCE)
    seen = {"no key": server.get("/v1/models", Authorization="").status}
    assert server.get("/v1/models", Origin="https://stranger.example").status == 403
    seen["same text"] = (
        text_of(server.chat(stream=True).chunks)
        == server.chat().json["choices"][0]["message"]["content"]
    )
    seen["replicas"] = [server.metric("ebbtide:replicas")]
    assert server.post("/sleep?level=0&mode=keep").status == 200
    held = [server.start(prompt="Hi", stream=index % 2 == 0) for index in range(4)]
    wait_until(lambda: server.metric("ebbtide:replicas") == 2, "a second replica", PATIENCE)
    seen["waiting"] = server.metric("vllm:num_requests_waiting")
    for connection in held:
        connection.close()
    server.wait_until_idle()
    seen["aborted"] = server.metric("vllm:request_success_total", finished_reason="abort")
    wait_until(lambda: server.metric("ebbtide:replicas") == 1, "the second to stop")
    print(json.dumps(seen))
"""


def test_a_config_file_deploys_an_endpoint_that_follows_its_load(ray_cluster, tmp_path, tiny_llama):
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)
    config = yaml.safe_load(example)
    config["proxy_location"] = "HeadOnly"
    config["http_options"]["port"] = 18_731
    [application] = config["applications"]
    application["route_prefix"] = "/llm"
    application["args"] |= {"model": str(tiny_llama), "served_model_name": "tiny"}
    application["args"] |= {"data_parallel_size": 1, "enable_sleep_mode": True}
    application["args"] |= {"max_model_len": 256}
    application["runtime_env"] = {"env_vars": {"EBBTIDE_API_KEY": "open-sesame"}}
    application["args"]["autoscaling_config"] |= {
        "max_replicas": 2,
        "target_ongoing_requests": 2,
        "upscale_delay_s": 0,
        "downscale_delay_s": 1,
        "metrics_interval_s": 0.2,
        "look_back_period_s": 1,
    }
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    with (tmp_path / "log").open("w") as log:
        command = [Path(sys.executable).with_name("serve"), "run", tmp_path / "serve.yaml"]
        process = ray_cluster.popen(*command, stdout=log, stderr=log)
    try:
        seen = json.loads(ray_cluster.python(CLIENT, 18_731, cwd=ROOT, timeout=3 * PATIENCE))
    except AssertionError as error:
        pytest.fail(f"{error}\n{(tmp_path / 'log').read_text()}")
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)
    assert seen == {"no key": 401, "same text": True, "replicas": [1], "waiting": 4, "aborted": 4}
    wait_until(lambda: not engines_below(ray_cluster.keeper), "the engines to end")
    wait_until(lambda: not processes_with("ray::Serve", ray_cluster.keeper), "Serve to end")


def test_what_an_application_cannot_take_is_refused_by_name(ray_cluster):
    refused = {
        "port cannot be set for an application": {"port": 80},
        "ssl_certfile cannot be set": {"ssl-certfile": "a.pem"},
        "did you mean upscale_delay_s": {
            "autoscaling_config": {"max_replicas": 2, "upscale_delay": 1}
        },
        "autoscaling_config's min_replicas is wrong": {
            "autoscaling_config": {"max_replicas": 2, "min_replicas": -1}
        },
    }
    program = """
        import json, sys
        from ebbtide.cluster.app import build
        from ebbtide.types.errors import SettingsError

        for args in json.loads(sys.argv[1]):
            try:
                build({"model": "m", **args})
            except SettingsError as error:
                print(error)
    """
    printed = ray_cluster.python(program, json.dumps(list(refused.values())))
    for cause, line in zip(refused, printed.splitlines(), strict=True):
        assert cause in line
