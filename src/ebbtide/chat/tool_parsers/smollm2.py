"""SmolLM2: all calls are one JSON array between Hermes' tags. An empty array is no call.

<tool_call>[{"name": "add", "arguments": {"a": 1}}]</tool_call>
"""

from collections.abc import Sequence

from ebbtide.chat.tool_parsers.base import Call, Term
from ebbtide.chat.tool_parsers.hermes import CLOSE, OPEN, Hermes


class SmolLM2(Hermes):
    def is_taught_by(self, template: str) -> bool:
        # The model's own template says nothing of tools, but it does say the model's name.
        # So does that of SmolLM3, which thinks, and writes as Hermes does.
        is_own = "named SmolLM" in template and OPEN not in template and "<think>" not in template
        return is_own or f"{OPEN}[" in template

    def write(self, calls: Sequence[Call]) -> str:
        return f"{OPEN}[{', '.join(map(self.write_object, calls))}]{CLOSE}"

    def write_results(self, results: Sequence[str]) -> str:
        """Given tags, or no plain request, the smaller sizes answer with the same call again."""
        returned = "".join(f"The function returned: {result}\n" for result in results)
        return f"{returned}\nTell me what this means, in plain words."

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        more = '(", " call)*' if allows_many else ""
        return f'"[" call {more} "]" {term(CLOSE)}'
