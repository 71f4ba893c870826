"""Soaks a server of five models in every feature, with disconnects, mistakes and admin calls.

It goes in rounds. New requests first run alone, then all mix under load, and then the server rests
and is measured. It fails on a status of 500 or more, a hang, an error in the log, an answer that
differs from its solo run, memory above the limit, or memory, threads or file handles that grow from
rest to rest.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.soaking.cases import (
    COMPLETIONS,
    EMBEDDINGS,
    RERANK,
    Case,
    bad_case,
    broken_message,
    good_cases,
)
from benchmarks.soaking.judging import ALLOWED_GROWTH, answer_on, growth
from benchmarks.soaking.models import CONTEXT, model_entries
from ebbtide.bench import options
from ebbtide.bench.offline.workloads import STANDARD_MODEL
from ebbtide.bench.serve.http_client import HttpClient, RequestFailedError, Response
from ebbtide.bench.serve.local_server import LocalServer, local_server, sampled
from ebbtide.bench.serve.scrape import Scrape
from ebbtide.types.sizes import MIB, format_bytes

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("first", "second", "hybrid")
LIMIT = 1400 * MIB
HANG_SECONDS = 180.0
REST_SECONDS = 4.0  # spare pages, scratch and the grammars' process go after 2
LONGEST_LOAD_SECONDS = 60.0
FEWEST_ROUNDS = 3
NEW_CASES_A_ROUND = 8
MOST_FAULTS_SHOWN = 20


class Soak:
    def __init__(self, server: LocalServer, args: argparse.Namespace) -> None:
        self.server, self.args = server, args
        self.client = HttpClient(server.address)
        self.draw = random.Random(args.seed)
        self.solos: list[tuple[Case, Any]] = []
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.rests: list[dict[str, int]] = []

    async def run(self) -> None:
        seconds = self.args.minutes * 60
        end = time.monotonic() + seconds
        load_seconds = min(LONGEST_LOAD_SECONDS, seconds / (2 * FEWEST_ROUNDS))
        chores = itertools.cycle((self.nap, self.squeeze, self.visit, self.profile, self.forget))
        while time.monotonic() < end or len(self.rests) < FEWEST_ROUNDS:
            await self.run_new_cases_alone()
            until = time.monotonic() + load_seconds
            clients = [self.be_a_client(until) for _ in range(self.args.clients)]
            await asyncio.gather(*clients, self.be_an_operator(until, chores, load_seconds / 10))
            self.rests.append(rest := await self.rest())
            print(
                f"Round {len(self.rests)}: {rest['bytes'] / 2**20:.1f} MiB, {rest['threads']} "
                f"threads, {rest['handles']} handles; {self.counts['answers compared']} answers "
                f"compared, {len(self.faults)} faults",
                flush=True,
            )
        metrics = await self.metrics()
        self.counts["preemptions"] = int(metrics.total("vllm:num_preemptions_total"))
        self.counts["cached tokens"] = int(metrics.total("vllm:prefix_cache_hits_total"))
        from_disk = metrics.total("ebbtide:prefix_cache_hits_total", tier="disk")
        self.counts["cached tokens from disk"] = int(from_disk)
        self.counts["drafts"] = int(metrics.total("vllm:spec_decode_num_drafts_total"))

    def fault(self, text: str) -> None:
        self.faults.append(text)
        if len(self.faults) <= MOST_FAULTS_SHOWN:
            print(f"FAULT: {text}", flush=True)

    def check_limit(self, samples: list[tuple[float, int]], limit: int) -> int:
        """Returns the peak."""
        if (peak := max(size for _, size in samples)) > limit:
            self.fault(f"{format_bytes(peak)} were resident under a limit of {format_bytes(limit)}")
        return peak

    async def ask(
        self, route: str, body: object = None, method: str = "POST", allowed: Any = (200,)
    ) -> Response | None:
        """None if the status is not allowed, or there was no reply."""
        try:
            response = await self.client.request(method, route, body, HANG_SECONDS)
        except RequestFailedError as error:
            self.fault(f"{route}: {error}: {json.dumps(body)[:600]}")
            return None
        if response.status not in allowed:
            reply = response.body[:300]
            self.fault(f"{route}: status {response.status}, {reply!r}: {json.dumps(body)[:600]}")
            return None
        return response

    async def metrics(self) -> Scrape:
        response = await self.ask("/metrics", method="GET")
        if response is None:
            raise RequestFailedError("the server no longer answers")
        return Scrape(response.body.decode())

    async def run_new_cases_alone(self) -> None:
        cases = good_cases(self.draw)
        for case in self.draw.sample(cases, NEW_CASES_A_ROUND) if self.solos else cases:
            await self.forget()
            if response := await self.ask(case.route, case.body):
                self.solos.append((case, answer_on(case.route, response.body, streamed=False)))
        if not self.solos:
            raise RequestFailedError("no request succeeded alone")

    # Clients

    async def be_a_client(self, until: float) -> None:
        acts = (self.repeat, self.hang_up, self.make_a_mistake, self.send_rubbish, self.look)
        while time.monotonic() < until:
            await self.draw.choices(acts, weights=(12, 3, 3, 1, 1))[0]()

    def vary(self, case: Case) -> dict[str, Any]:
        """Adds only what must not change the answer."""
        if not case.generates:
            return case.body
        body = case.body | {"priority": self.draw.randrange(3)}
        if self.draw.random() < 0.3:
            body["cache_salt"] = str(self.draw.random())
        if case.can_stream and self.draw.random() < 0.5:
            body["stream"] = True
            if case.route.endswith("completions"):
                body["stream_options"] = {"include_usage": True}
                body["stream_interval"] = self.draw.choice((1, 4))
        return body

    async def repeat(self) -> None:
        case, solo = self.draw.choice(self.solos)
        body = self.vary(case)
        response = await self.ask(case.route, body, allowed=(200, 429))
        if response is None:
            return
        if response.status == 429:
            self.counts["turned away with 429"] += 1
            await asyncio.sleep(0.5)
            return
        try:
            answer = answer_on(case.route, response.body, "stream" in body)
        except ValueError as error:
            self.fault(f"{case.kind}: {error}: {json.dumps(body)}")
            return
        self.counts["answers compared"] += 1
        self.counts[f"from {case.route}"] += 1
        self.counts["with an image"] += case.kind == "image"
        self.counts[f"of {case.body['model']}"] += 1
        if answer != solo:
            self.fault(f"{case.kind}: {json.dumps(body)}\n  gave  {answer}\n  alone {solo}")

    async def hang_up(self) -> None:
        case, _ = self.draw.choice(self.solos)
        body = self.vary(case) | ({"max_tokens": 100} if "max_tokens" in case.body else {})
        try:
            response = await self.client.request("POST", case.route, body, self.draw.expovariate(1))
        except RequestFailedError:
            self.counts["disconnects"] += 1
        else:
            if response.status not in (200, 429):
                self.fault(f"status {response.status}, {response.body[:300]!r}: {json.dumps(body)}")

    async def make_a_mistake(self) -> None:
        case = bad_case(self.draw, self.draw.choice(NAMES))
        await self.ask(case.route, case.body, allowed=range(400, 500))
        self.counts["bad requests"] += 1

    async def send_rubbish(self) -> None:
        message, must_be_refused = broken_message(self.draw)
        address = self.server.address
        try:
            reader, writer = await asyncio.open_connection(address.host, address.port)
            with contextlib.closing(writer):
                writer.write(message)
                if not must_be_refused:
                    await asyncio.sleep(self.draw.random())
                elif b" 4" not in (line := await asyncio.wait_for(reader.readline(), HANG_SECONDS)):
                    self.fault(f"{message!r} got {line!r}")
        except OSError as error:
            self.fault(f"{message!r}: {error!r}")
        self.counts["broken messages"] += 1

    async def look(self) -> None:
        route = self.draw.choice(("/health", "/metrics", "/v1/models", "/server_info"))
        await self.ask(route, method="GET")
        body = {"model": self.draw.choice(NAMES), "prompt": "high water " * 3000}
        await self.ask("/tokenize", body, allowed=(200, 429))

    # The operator

    async def be_an_operator(self, until: float, chores: Any, pause: float) -> None:
        await asyncio.sleep(pause)
        while time.monotonic() < until:
            chore = next(chores)
            await chore()
            self.counts["admin chores"] += 1
            await asyncio.sleep(pause)

    async def forget(self) -> None:
        await self.ask("/reset_prefix_cache")

    async def nap(self) -> None:
        await self.ask(f"/sleep?level={self.draw.choice((0, 1))}&mode=keep")
        await asyncio.sleep(0.3)
        await self.ask("/wake_up")

    async def squeeze(self) -> None:
        """Lowers the limit until the models' weights no longer fit together."""
        metrics = await self.metrics()
        weights = metrics.total("ebbtide:model_memory_bytes", model_name=NAMES[0], use="weights")
        lower = int(metrics.total("ebbtide:memory_charged_bytes") - weights / 2)
        response = await self.ask("/memory_limit", {"memory_limit": lower}, allowed=(200, 400))
        if response and response.status == 200:
            self.counts["lowered limits"] += 1
            with sampled(self.server.resident_bytes) as samples:
                await asyncio.sleep(3)
            self.check_limit(samples, lower)
            limit = int(metrics.total("ebbtide:memory_limit_bytes"))
            await self.ask("/memory_limit", {"memory_limit": limit})

    async def visit(self) -> None:
        """A third model comes, answers and goes."""
        guest = {"model": self.args.models[0], "served_model_name": "guest"}
        await self.ask("/v1/models", guest | {"max_model_len": CONTEXT})
        body = {"model": "guest", "prompt": "Hello", "max_tokens": 2}
        await self.ask(COMPLETIONS, body, allowed=(200, 429))
        await self.ask("/v1/models/guest", method="DELETE")

    async def profile(self) -> None:
        await self.ask("/start_profile")
        await asyncio.sleep(0.5)
        await self.ask("/stop_profile")

    # At rest

    async def rest(self) -> dict[str, int]:
        for name in NAMES:  # so that every rest finds the same weights in memory
            body = {"model": name, "prompt": "Hello", "max_tokens": 1, "guided_regex": "[a-z]+"}
            await self.ask(COMPLETIONS, body)
        await self.ask(EMBEDDINGS, {"model": "embedder", "input": "Hello"})
        await self.ask(RERANK, {"model": "reranker", "query": "Hello", "documents": ["Hello"]})
        await self.forget()
        self.client.close()
        await asyncio.sleep(REST_SECONDS)
        processes = [top := psutil.Process(self.server.pid), *top.children(recursive=True)]
        held = {
            "bytes": self.server.resident_bytes(),
            "threads": sum(process.num_threads() for process in processes),
            "handles": sum(process.num_fds() for process in processes),
            "processes": len(processes),
        }
        metrics = await self.metrics()
        for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
            if left := metrics.total(f"vllm:{name}"):
                self.fault(f"{name} is {left} with no request open")
        return held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=options.positive, default=30.0, help="(default: 30)")
    parser.add_argument("--clients", type=options.count, default=16, help="(default: 16)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--models",
        nargs=2,
        default=[SMALL_MODEL, STANDARD_MODEL],
        metavar="MODEL",
        help="two chat models with one tokenizer: the first also drafts for the second",
    )
    parser.add_argument(
        "--settings",
        type=options.json_object,
        default={},
        metavar="JSON",
        help="more settings for the server",
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="ebbtide-soak-") as folder:
        settings = {"enable_admin_routes": True, "profile_result_dir": folder}
        settings |= {"memory_limit": LIMIT} | args.settings
        with local_server(model_entries(*args.models, Path(folder)), **settings) as server:
            soak = Soak(server, args)
            limit = int(server.metrics().total("ebbtide:memory_limit_bytes"))
            try:
                with sampled(server.resident_bytes) as samples:
                    uvloop.run(soak.run())
                peak = soak.check_limit(samples, limit)
                print(f"The peak was {format_bytes(peak)} of {format_bytes(limit)}")
            except (RequestFailedError, psutil.Error) as error:
                soak.fault(f"the soak stopped: {error}")
            log = server.log.read_text(errors="replace")
    if found := re.search(r"^.*(Traceback|ERROR)", log, re.MULTILINE):
        soak.fault(f"the log has an error:\n{log[found.start() :][:4000]}")
    print(", ".join(f"{count:,} {name}" for name, count in sorted(soak.counts.items())))
    for name, grown in growth(soak.rests).items() if soak.rests else ():
        print(f"Growth in {name}: {grown:+,} (at most {ALLOWED_GROWTH[name]:,})")
        if grown > ALLOWED_GROWTH[name]:
            soak.fault(f"{name} grew by {grown:,}")
    print(f"FAILED with {len(soak.faults)} faults" if soak.faults else "Passed")
    return int(bool(soak.faults))


if __name__ == "__main__":
    sys.exit(main())
