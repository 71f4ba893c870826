"""Embedders and a reranker on real weights, against sentence-transformers in float32.

    python benchmarks/pooling_accuracy.py [MODEL ...] [--texts FILE] [--formats default int8]

The passages are sentences and paragraphs of the manual, or the lines of a file. For each format it
prints the least cosine, and for how many queries the best passage and the order of the best five
are the reference's. Where the order differs, the gap is how far apart the reference scores the
passages that changed places, as a share of its scores' range. The exit status is 1 if a cosine is
too low, a gap too wide, or a result alone differs in any bit from the one in the batch.
"""

import argparse
import re
import sys
from pathlib import Path

import numpy as np

from ebbtide import LLM

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
# The settings, the least cosine, and the widest gap.
FORMATS = {
    "default": ({}, 0.9995, 0.01),
    "bfloat16": ({"dtype": "bfloat16"}, 0.9995, 0.01),
    "int8": ({"quantization": "int8"}, 0.995, 0.05),
    "int4": ({"quantization": "int4"}, 0.9, 0.25),
}
QUERIES = (
    "How do I limit the server's memory?",
    "which quantisation formats are supported",
    "Serve several models from one process",
    "Why is the first token slow?",
    "tool calling with streaming",
    "Wie installiere ich das Programm?",
    "¿Cómo se usa una GPU?",
    "前缀缓存是如何工作的",
)
RERANKED = 20  # passages for each query
CUT = {"use_tqdm": False, "tokenization_kwargs": {"truncate_prompt_tokens": -1}}


def passages_of(path: Path | None, count: int) -> list[str]:
    if path is not None:
        return path.read_text().splitlines()[:count]
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    blocks = [" ".join(each.split()) for page in pages for each in page.read_text().split("\n\n")]
    paragraphs = [each for each in blocks if re.match(r"[A-Z]", each)]
    chosen = paragraphs[:: len(paragraphs) // count][:count]
    sentences = [each.partition(". ")[0] for each in chosen[::2]]
    too_long = " ".join(chosen[:12])
    return list(dict.fromkeys([*sentences, *chosen[1::2], too_long]))


def cosines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    left, right = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (left, right))
    return left @ right.T


def ranking(ours: np.ndarray, expected: np.ndarray) -> tuple[str, float]:
    """Takes scores of [queries, passages]."""
    best, best_expected = (np.argsort(-each, axis=1)[:, :5] for each in (ours, expected))
    lost = np.take_along_axis(expected, best_expected, 1) - np.take_along_axis(expected, best, 1)
    gap = float((np.abs(lost) / np.ptp(expected, axis=1, keepdims=True)).max())
    firsts, fives = (best == best_expected)[:, 0].sum(), (best == best_expected).all(axis=1).sum()
    return f"best {firsts} and best five {fives} of {len(ours)}, gap {gap:.2%}", gap


class Embedder:
    def __init__(self, name: str, passages: list[str]) -> None:
        from sentence_transformers import SentenceTransformer

        self.texts = [*QUERIES, *passages]
        self.expected = SentenceTransformer(name, device="cpu").encode(self.texts, batch_size=4)

    def run(self, llm: LLM, chosen: slice) -> np.ndarray:
        return np.array([each.outputs.embedding for each in llm.embed(self.texts[chosen], **CUT)])

    def compare(self, ours: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        count = len(QUERIES)
        scores = (cosines(each[:count], each[count:]) for each in (ours, self.expected))
        return cosines(ours, self.expected).diagonal().min(), *scores


class Reranker:
    def __init__(self, name: str, passages: list[str]) -> None:
        from sentence_transformers import CrossEncoder

        some = passages[:: len(passages) // RERANKED][:RERANKED]
        self.pairs = [(query, passage) for query in QUERIES for passage in some]
        self.expected = CrossEncoder(name, device="cpu").predict(self.pairs, batch_size=4)

    def run(self, llm: LLM, chosen: slice) -> np.ndarray:
        queries, passages = map(list, zip(*self.pairs[chosen], strict=True))
        return np.array([each.outputs.score for each in llm.score(queries, passages, **CUT)])

    def compare(self, ours: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The cosine is of a query's scores, less their mean."""
        scores = [each.reshape(len(QUERIES), -1) for each in (ours, self.expected)]
        centred = [each - each.mean(axis=1, keepdims=True) for each in scores]
        return cosines(*centred).diagonal().min(), *scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=Path)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["default", "int8"])
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    passages, passed = passages_of(args.texts, args.count), True
    for name in args.models:
        task = (Reranker if "cross-encoder" in name else Embedder)(name, passages)
        for label in args.formats:
            settings, least, widest = FORMATS[label]
            with LLM(name, num_threads=args.threads, **settings) as llm:
                ours = task.run(llm, slice(None))
                alone = [task.run(llm, slice(at, at + 1))[0] for at in range(0, len(ours), 10)]
            cosine, scores, expected = task.compare(ours)
            order, gap = ranking(scores, expected)
            is_same = np.array_equal(alone, ours[::10])
            print(
                f"{name} {label}: cosine {cosine:.6f}; {order}; same alone: {is_same}", flush=True
            )
            passed &= cosine >= least and gap <= widest and is_same
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
