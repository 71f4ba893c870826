"""`ebbtide top` shows what a real server is doing."""

import re
import socket

import pytest
from rich.console import Console

from ebbtide.bench.serve.local_server import local_server
from ebbtide.bench.serve.scrape import Scrape
from ebbtide.cli import main, top

NAME = "tiny[bold]er[/bold]"


@pytest.fixture(scope="module")
def server(tiny_llama):
    models = [{"model": str(tiny_llama), "served_model_name": name} for name in (NAME, "other")]
    with local_server(models, memory_limit="1GiB", num_threads=1) as server:
        yield server


def test_one_view_has_the_limit_and_every_model_by_its_plain_name(server, capsys):
    assert main(["top", "--base-url", f"{server.address}/v1", "--once", "--interval", "0.05"]) == 0
    view = capsys.readouterr().out
    assert "limit 1,024.0 MiB" in view
    assert (view.count(NAME), view.count("other")) == (2, 2)
    resident = float(re.search(r"([\d.]+) MiB resident", view)[1])
    assert resident == pytest.approx(server.resident_bytes() / 2**20, rel=0.1)


def test_rates_are_of_what_happened_between_two_views(server):
    before = top.fetch(str(server.address))
    body = {"model": "other", "prompt": [5] * 40, "max_tokens": 10, "ignore_eos": True}
    assert server.request("POST", "/v1/completions", body).status == 200
    now = top.fetch(str(server.address))
    now.time = before.time + 2
    console = Console(width=100, record=True)
    console.print(top.render(before, now))
    assert re.search(r"other +0 +0 +20\.0 +5\.0 +0% +0% +0", console.export_text())


def test_a_gpus_limit_is_kept_apart_from_the_hosts_memory(server):
    text = server.request("GET", "/metrics").body.decode()
    scrape = Scrape(text.replace('device="cpu"', 'device="cuda"'))
    headline = top.render(scrape, scrape).renderables[0].plain
    assert re.fullmatch(r"GPU memory: .* charged, limit .*\. Host memory: .* resident", headline)


def test_a_port_with_no_server_gets_one_line(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["top", "--port", str(unused.getsockname()[1])]) != 0
    assert re.fullmatch(
        r".*cannot read http://127\.0\.0\.1:\d+/metrics.*\n", capsys.readouterr().err
    )


def test_a_port_out_of_range_is_refused_and_not_wrapped_round(server, capsys):
    assert main(["top", "--port", str(65536 + server.address.port)]) != 0
    assert "1 to 65,535" in capsys.readouterr().err
