"""`ebbtide run-batch`: answers a file of requests, here or on Ray, and resumes where it stopped."""

import argparse
import contextlib
import os
import socket
import sys
from typing import TYPE_CHECKING

from ebbtide.batch import settings as batch
from ebbtide.config.layers import ServeSettings
from ebbtide.config.parsing import checking as resolve
from ebbtide.config.parsing.arguments import add_engine_arguments, read_serve_settings
from ebbtide.distributed.ray_session import ray_session, require_ray
from ebbtide.server.http.sockets import bound_sockets
from ebbtide.types.errors import SettingsError

if TYPE_CHECKING:
    from ebbtide.batch.job import BatchJob

_RAY_FLAGS = "--ray-address or -dp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--input-file",
        required=True,
        metavar="IN",
        help="requests in OpenAI's batch format: a file, an http(s) URL, or - for standard input",
    )
    add(
        "-o",
        "--output-file",
        required=True,
        metavar="OUT",
        help="a file, resumed if it is unfinished; a URL for PUT; or - for standard output",
    )
    add("--overwrite", action="store_true", help="start again, whatever the output holds")
    add(
        "--output-tmp-dir",
        metavar="FOLDER",
        help="where a piped or downloaded input, and the output for a URL, are kept meanwhile",
    )
    add(
        "--max-inflight",
        type=int,
        metavar="N",
        help="the most requests that an engine holds (default: twice --max-num-seqs)",
    )
    add("--enable-metrics", action="store_true", help="offer /metrics at --host and --port")
    add("--disable-tqdm", action="store_true", help="log the progress, in place of a bar")
    add_engine_arguments(parser)
    shared = ("ray_address", *batch.JOB_SETTINGS)
    parser.epilog = (
        f"With {_RAY_FLAGS} N the job runs on Ray Data. These flags of `ebbtide serve` apply too: "
        f"{', '.join(map(resolve.flag_of, shared))}."
    )


def run(args: argparse.Namespace) -> int:
    settings = _read_settings(args)
    max_inflight = batch.checked_inflight(args.max_inflight)
    if args.output_tmp_dir is not None and not os.path.isdir(args.output_tmp_dir):
        raise SettingsError(f"--output-tmp-dir {args.output_tmp_dir} is not a folder")

    from ebbtide.batch.job import JobOptions, run_job  # here, so that --help answers at once

    options = JobOptions(
        input_file=args.input_file,
        output_file=args.output_file,
        tmp_dir=args.output_tmp_dir,
        overwrite=args.overwrite,
        wants_bar=not args.disable_tqdm,
        config_file=args.config,
    )
    with contextlib.ExitStack() as stack:
        sockets = stack.enter_context(bound_sockets(settings.server)) if args.enable_metrics else []
        run_job(options, settings, lambda job: _answer(job, max_inflight, sockets))
    return 0


def _read_settings(args: argparse.Namespace) -> ServeSettings:
    settings = read_serve_settings(args, runs_one=True)
    if _runs_on_ray(settings):
        require_ray(_RAY_FLAGS)
        if args.enable_metrics:
            raise SettingsError(
                f"--enable-metrics shows one local engine, so it cannot be used with {_RAY_FLAGS}. "
                "Ray has metrics of its own."
            )
    elif settings.cluster.data_parallel_size_local not in (None, 1):
        resolve.notice("--data-parallel-size-local", "there is one engine, and -dp asks for more")
    settings.models[0].notice_no_profile()
    listening = batch.METRICS_SETTINGS if args.enable_metrics else ()
    return batch.for_a_job(settings, also_used=("ray_address", *listening))


def _runs_on_ray(settings: ServeSettings) -> bool:
    """On Ray Data. One engine whose ranks Ray places stays here, as a server's does."""
    cluster, parallel = settings.cluster, settings.models[0].parallel
    if cluster.data_parallel_size > 1:
        return True
    return cluster.ray_address is not None and not parallel.has_ranks_on_ray


def _answer(job: "BatchJob", max_inflight: int | None, sockets: list[socket.socket]) -> None:
    address = job.settings.cluster.ray_address
    if _runs_on_ray(job.settings):
        # Ray prints, and the output may be there.
        with contextlib.redirect_stdout(sys.stderr), ray_session(_RAY_FLAGS, address) as is_private:
            from ebbtide.cluster.jobs import batch_job  # the session must import Ray first

            batch_job.answer_on_ray(job, max_inflight, can_grow=not is_private)
    else:
        from ebbtide.batch.local import answer_locally

        if address is not None:
            os.environ["RAY_ADDRESS"] = address  # for the engine's ranks
        answer_locally(job, max_inflight, sockets)
