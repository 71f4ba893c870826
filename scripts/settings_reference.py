"""Writes the reference part of docs/settings.md from the declarations of the settings."""

import textwrap
from pathlib import Path

from ebbtide.config.declare import Setting
from ebbtide.config.engine import MODEL_GROUPS, PROCESS_GROUPS, SERVER_GROUPS
from ebbtide.config.parsing.arguments import placeholder, shown_default, title_of
from ebbtide.config.parsing.checking import flag_of, settings_of
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS, VllmFlag

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
MARKER = "<!-- `make docs` writes the rest of this page from the code. -->\n"
_UNREACHED = 2**20  # a maximum from here up only catches typing errors, so it is not shown
_SCOPES = (
    ("Settings of each model", MODEL_GROUPS, "Each model of a server may have its own."),
    ("Settings of the process", PROCESS_GROUPS, "All the models share these."),
    ("Settings of the server", SERVER_GROUPS, "These are for `ebbtide serve`."),
)


def updated_page() -> str:
    introduction, _ = PAGE.read_text().split(MARKER)
    sections = []
    for title, groups, scope in _SCOPES:
        sections += [f"## {title}\n\n{scope}\n", *map(_group_section, groups)]
    return introduction + MARKER + "\n" + "\n".join([*sections, _vllm_section()])


def _table(header: list[str], rows: list[list[str]]) -> str:
    title, *lines = (
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n"
        for line in (header, *rows)
    )
    return "".join([title, "|---" * len(header) + "|\n", *lines])


def _group_section(group: type) -> str:
    rows = [_setting_row(setting) for setting in settings_of(group).values()]
    return f"### {title_of(group)}\n\n{_table(['flag', 'meaning'], rows)}"


def _setting_row(setting: Setting) -> list[str]:
    flags = ", ".join(f"`{flag}`" for flag in (flag_of(setting.name), *setting.aliases))
    value = placeholder(setting)
    meaning = setting.help
    if value.startswith("{"):
        meaning += f" Values: {value.strip('{}').replace(',', ', ')}."
    elif isinstance(setting.default, tuple):
        flags += f" {value}..."
    elif not isinstance(setting.default, bool):
        flags += f" {value}"
    if setting.maximum is not None and setting.maximum < _UNREACHED:
        meaning += f" At most {setting.maximum:,}."
    if setting.default is not False and (default := shown_default(setting)):
        meaning += f" Default: `{default}`."
    return [flags, meaning]


def _vllm_section() -> str:
    flags = list(VLLM_FLAGS.values())
    harmless = ", ".join(_spelling(flag) for flag in flags if flag.is_harmless)
    refused: dict[str, list[str]] = {}
    for flag in flags:
        if not flag.is_harmless:
            refused.setdefault(flag.help, []).append(_spelling(flag))
    rows = [[", ".join(spellings), reason] for reason, spellings in refused.items()]
    return (
        "## vLLM's flags that give a notice\n\n"
        "These cannot change results here. Each is accepted, and a line in the log says why.\n\n"
        f"{textwrap.fill(harmless, 120, break_on_hyphens=False)}\n\n"
        "## vLLM's flags that are refused\n\n"
        "These are accepted only when off, empty, or at a value in brackets.\n\n"
        f"{_table(['flags', 'why'], rows)}"
    )


def _spelling(flag: VllmFlag) -> str:
    text = " or ".join(f"`{name}`" for name in (flag_of(flag.name), *flag.aliases))
    if flag.neutral and not flag.is_switch:
        text += f" ({', '.join(flag.neutral)})"
    return text


if __name__ == "__main__":
    PAGE.write_text(updated_page())
