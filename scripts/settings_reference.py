"""Writes the reference part of docs/settings.md from the declarations of the settings."""

from pathlib import Path

from ebbtide.config.cluster import ClusterSettings
from ebbtide.config.declare import Setting
from ebbtide.config.engine import ALL_GROUPS, MODEL_GROUPS, PROCESS_GROUPS
from ebbtide.config.parsing.arguments import placeholder, shown_default, title_of
from ebbtide.config.parsing.checking import flag_of, settings_of
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS, VllmFlag

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
MARKER = "<!-- `make docs` writes the rest of this page from the code. -->\n"


def updated_page() -> str:
    introduction, _ = PAGE.read_text().split(MARKER)
    sections = [_group_section(group) for group in ALL_GROUPS]
    return introduction + MARKER + "\n" + "\n".join([*sections, _vllm_section()])


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines
    )


def _group_section(group: type) -> str:
    if group in MODEL_GROUPS:
        scope = "Each model may have its own."
    elif group in PROCESS_GROUPS:
        scope = "One value for all the models of a process."
    elif group is ClusterSettings:
        scope = (
            "For `ebbtide serve`. `run-batch` takes the number of replicas and Ray's address. "
            "Other commands and `LLM()` refuse more than one replica, and give the rest a notice."
        )
    else:
        scope = (
            "For `ebbtide serve`. Where another command or `LLM()` has no use for one, it says so."
        )
    rows = [_setting_row(setting) for setting in settings_of(group).values()]
    table = _table(["flag", "value", "default", "meaning"], rows)
    return f"## {title_of(group)}\n\n{scope}\n\n{table}"


def _setting_row(setting: Setting) -> list[str]:
    flags = ", ".join(f"`{flag}`" for flag in (flag_of(setting.name), *setting.aliases))
    value = placeholder(setting).strip("{}").replace(",", ", ")
    if isinstance(setting.default, bool):
        value = "switch"
    elif isinstance(setting.default, tuple):
        value += " ..."
    if setting.minimum is not None:
        value += f" from {setting.minimum:,}"
    if setting.maximum is not None:
        value += f" to {setting.maximum:,}"
    default = shown_default(setting)
    return [flags, value, default and f"`{default}`", setting.help]


def _vllm_section() -> str:
    flags = list(VLLM_FLAGS.values())
    harmless = _by_reason([flag for flag in flags if flag.is_harmless])
    refused = _by_reason([flag for flag in flags if not flag.is_harmless])
    return (
        "## vLLM's flags that give a notice\n\n"
        "These cannot change results here. Each is accepted, with one line in the log.\n\n"
        f"{_table(['flags', 'why'], harmless)}\n"
        "## vLLM's flags that are refused\n\n"
        "These are accepted only when off, empty, or at a value in brackets, which asks for what\n"
        "Ebbtide does anyway. A flag that is not on this page is refused as unknown.\n\n"
        f"{_table(['flags', 'why'], refused)}"
    )


def _by_reason(flags: list[VllmFlag]) -> list[list[str]]:
    spellings: dict[str, list[str]] = {}
    for flag in flags:
        text = " or ".join(f"`{name}`" for name in (flag_of(flag.name), *flag.aliases))
        if flag.neutral and not flag.is_switch:
            text += f" ({', '.join(flag.neutral)})"
        spellings.setdefault(flag.help, []).append(text)
    return [[", ".join(texts), reason] for reason, texts in spellings.items()]


if __name__ == "__main__":
    PAGE.write_text(updated_page())
