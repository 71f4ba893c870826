"""`ebbtide plan`: prints the memory plan that `ebbtide serve` would log, from the config alone."""

import argparse

from ebbtide.config.parsing.arguments import add_serve_arguments, read_serve_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ebbtide.cli.dry_run import dry_run_server

    (plan, _, _), replicas_here = dry_run_server(read_serve_settings(args))
    if replicas_here is not None:
        print(f"For each replica, with {replicas_here} on a machine like this one.")
    print(*plan.table(), *plan.cache_sizes(), sep="\n")
    return 0
