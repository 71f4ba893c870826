"""The argument parser of a script that was written for vLLM."""

import argparse
from typing import Any, NoReturn

from ebbtide.config.parsing.flag_parser import FlagParser
from ebbtide.types.errors import SettingsError

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(FlagParser):
    """argparse's, which also takes `--snake_case`, `--switch=False` and `--json.key value`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # A script may define a flag that vLLM's engine lacks and ours has.
        options.setdefault("conflict_handler", "resolve")
        options.pop("add_json_tip", None)  # a paragraph in vLLM's help
        argparse.ArgumentParser.__init__(self, *arguments, **options)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return argparse.ArgumentParser.parse_args(self, args, namespace)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            words = self._normalise(args)
        except SettingsError as error:
            self.error(str(error))
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        argparse.ArgumentParser.error(self, message)

    def _is_for_argparse(self, spelling: str) -> bool:
        """It may be a subcommand's flag, an abbreviation, or one that the script wants back."""
        return spelling.replace("_", "-") not in self._option_string_actions
