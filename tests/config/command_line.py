"""Reads settings from a command line, as the commands do."""

import shlex

from ebbtide.config.parsing import arguments
from ebbtide.config.parsing.flag_parser import FlagParser


def serve_settings(line):
    parser = FlagParser(prog="ebbtide serve")
    arguments.add_serve_arguments(parser)
    return arguments.read_server_of_any_models(parser.parse_command_line(shlex.split(line)))


def engine_settings(line, default_model=None):
    parser = FlagParser(prog="ebbtide generate")
    arguments.add_engine_arguments(parser, default_model)
    return arguments.read_engine_settings(parser.parse_command_line(shlex.split(line)))
