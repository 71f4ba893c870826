"""Whether Ebbtide and llama.cpp give the same token ids and perplexity on the same GGUF files.

    python benchmarks/gguf_parity.py Q4_0 Q4_K_M model.gguf --text wiki.test.txt

A file is a path, or a type that llama.cpp's quantiser then makes from --model. The exit status is 1
if any ids differ, or if the perplexities are more than 1% apart.
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
from pathlib import Path

from peers.install import Peers

from ebbtide import EbbtideError, cli
from ebbtide.bench import options
from ebbtide.bench.offline import workloads
from ebbtide.bench.offline.quality import read_text_end
from ebbtide.config.model import ModelSettings
from ebbtide.platform.system import default_num_threads
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.weights.files import locate_model, locate_tokenizer

MOST_APART = 0.01
NUM_MIXTURES = 500
# What pre-tokenizers differ on. Random mixtures of these and the special tokens are compared too.
FRAGMENTS = (
    *(" ", "  ", " " * 19, "\t", "\n", "\n\n", "\r\n", "\u00a0", "1", "42", "1234567", "3.14"),
    *("the", " The", "HTTPServer", "camelCase", "'s", "'LL", "don't", "...", "-->", "($x)", "/"),
    *("naïve", "e\u0301", "Straße", "привет", "你好", "こんにちは", "한국어", "नमस्ते", "🦙", "½"),
)


def differing_texts(peers: Peers, path: Path, text: str) -> tuple[list[str], int]:
    """The texts whose ids differ, and how many were compared."""
    tokenizer = Tokenizer(locate_tokenizer(str(path), None, ModelSettings()))
    pieces, draw = [*FRAGMENTS, *tokenizer.all_special_tokens[:4]], random.Random(0)
    mixtures = ["".join(draw.choices(pieces, k=draw.randint(1, 8))) for _ in range(NUM_MIXTURES)]
    texts = ["", text, *mixtures]
    theirs = json.loads(peers.llama_cpp("tokenize", path, given=json.dumps(texts)))
    pairs = zip(texts, theirs, strict=True)
    return [each for each, ids in pairs if tokenizer.encode(each) != ids], len(texts)


def our_quality(args: argparse.Namespace, path: Path) -> dict:
    with tempfile.NamedTemporaryFile() as saved, contextlib.redirect_stdout(io.StringIO()):
        words = ["bench", "quality", path, "--text", args.text, "--output-json", saved.name]
        words += ["--last-bytes", args.last_bytes, "--window", args.window]
        if status := cli.main([*map(str, words), "--num-threads", str(args.threads)]):
            sys.exit(status)
        return json.load(saved)


def compare(args: argparse.Namespace, peers: Peers, name: str, text: str) -> bool:
    path = options.path(name)
    if not path.is_file():
        folder = locate_model(ModelSettings(model=args.model), with_weights=True).folder
        path = peers.gguf(folder, args.model, name)
    differing, num_texts = differing_texts(peers, path, text)
    for each in differing[:3]:
        print(f"{name}: ids differ on {each[:80]!r}", file=sys.stderr)
    cells = [name, f"{num_texts - len(differing)} of {num_texts}"]
    ratio = 1.0
    if not args.ids_only:
        ours = our_quality(args, path)
        sizes = (str(args.window), str(args.threads))
        theirs = json.loads(peers.llama_cpp("perplexity", path, *sizes, given=json.dumps(text)))
        ratio = ours["perplexity"] / theirs["perplexity"]
        cells += [f"{value:.4f}" for value in (ours["perplexity"], theirs["perplexity"], ratio)]
        cells += [f"{size / 1e6:.0f}" for size in (ours["weight_bytes"], path.stat().st_size)]
    print(f"| {' | '.join(cells)} |", flush=True)
    return not differing and abs(ratio - 1) <= MOST_APART


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE")
    add("--text", type=options.path, required=True, metavar="FILE")
    add("--last-bytes", type=options.count_or_zero, default=38_400, metavar="N")
    add("--window", type=options.whole(4), default=512, metavar="N")
    add("--ids-only", action="store_true", help="also for a file that has only a vocabulary")
    add("--model", default=workloads.STANDARD_MODEL)
    add("--threads", type=options.count, default=default_num_threads())
    add("--cache-dir", type=options.path, default="~/.cache/ebbtide-peers", metavar="DIR")
    args = parser.parse_args()
    text, peers = read_text_end(args.text, args.last_bytes), Peers(args.cache_dir)
    titles = ["file", "texts with the same ids"]
    if not args.ids_only:
        titles += ["perplexity", "llama.cpp's", "ratio", "MB in memory", "MB in the file"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    verdicts = [compare(args, peers, name, text) for name in args.files]
    return int(not all(verdicts))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EbbtideError as error:
        sys.exit(str(error))
