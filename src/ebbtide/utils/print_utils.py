"""For scripts that show an embedding."""

from collections.abc import Sequence

__all__ = ["print_embeddings"]

_MOST_SHOWN = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [str(value) for value in embeds[:_MOST_SHOWN]]
    if len(embeds) > _MOST_SHOWN:
        shown.append("...")
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
