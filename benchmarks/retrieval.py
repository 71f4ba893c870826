"""An embedder, a reranker and a chat model under one memory limit.

A LangChain chain answers questions from this project's manual. Then one request embeds many
passages of it while a chat streams. It prints the peak memory and the stream's longest gap.

    python -m venv /tmp/langchain
    /tmp/langchain/bin/pip install langchain-{openai,cohere,classic,text-splitters} numpy
    python benchmarks/retrieval.py --langchain /tmp/langchain/bin/python
"""

import argparse
import itertools
import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from ebbtide.bench.serve.local_server import local_server, sampled
from ebbtide.types.sizes import format_bytes

DOCS = Path(__file__).parents[1] / "docs"
CHAIN = Path(__file__).with_name("peers") / "langchain_chain.py"
QUESTIONS = (
    "Which routes need no API key?",
    "How do I resume a batch job?",
    "What is the largest rank of a LoRA adapter?",
)


def run_chain(python, url):
    command = [python, CHAIN, url, DOCS, *QUESTIONS]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(f"LangChain indexed {result['chunks']:,} chunks.")
    for each in result["answers"]:
        print(f"  {each['question']} [{', '.join(each['pages'])}]\n    {each['answer']!r}")


def passages(count, num_words):
    words = [word for page in sorted(DOCS.glob("*.md")) for word in page.read_text().split()]
    endless = itertools.cycle(filter(str.isalpha, words))
    return [" ".join(itertools.islice(endless, num_words)) for _ in range(count)]


def stream_gaps(client, goes_on):
    """The seconds before each chunk of one chat after another, the first included."""
    gaps = []
    while goes_on():
        last = time.perf_counter()
        with client.chat.completions.create(
            model="chat",
            messages=[{"role": "user", "content": "Tell a long story about the tide."}],
            max_tokens=512,
            stream=True,
            extra_body={"ignore_eos": True},
        ) as stream:
            for _ in itertools.takewhile(lambda _: goes_on(), stream):
                gaps.append(time.perf_counter() - last)
                last += gaps[-1]
    return gaps


def embed_beside_a_chat(url, texts):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=3600)
    # Unparsed, or this process would stall its own stream while it reads the vectors.
    embed = client.embeddings.with_raw_response.create
    with ThreadPoolExecutor(1) as thread:
        start = time.perf_counter()
        embedding = thread.submit(embed, model="embedder", input=texts)
        gaps = stream_gaps(client, lambda: not embedding.done())
        seconds = time.perf_counter() - start
    reply = embedding.result().parse()
    assert len(reply.data) == len(texts)
    print(f"{len(texts):,} passages, {reply.usage.prompt_tokens:,} tokens, in {seconds:.0f} s.")
    print(
        f"Meanwhile {len(gaps):,} chunks of chat: median gap {statistics.median(gaps):.3f} s, "
        f"longest {max(gaps):.3f} s."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--langchain", metavar="PYTHON", help="without it, no chain is run")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory-limit", default="1GiB")
    parser.add_argument("--passages", type=int, default=10_000)
    parser.add_argument("--words", type=int, default=40, help="in a passage")
    args = parser.parse_args()
    names = ("embedder", "reranker", "chat")
    models = [{"model": getattr(args, name), "served_model_name": name} for name in names]
    with local_server(models, memory_limit=args.memory_limit) as server:
        url = f"http://127.0.0.1:{server.address.port}"
        with sampled(server.resident_bytes) as samples:
            if args.langchain:
                run_chain(args.langchain, url)
            if args.passages:
                embed_beside_a_chat(url, passages(args.passages, args.words))
        loads = server.metrics().total("ebbtide:model_loads_total")
    sizes = [size for _, size in samples]
    print(f"Memory: {format_bytes(sizes[0])} at rest, {format_bytes(max(sizes))} at the peak.")
    print(f"Weights were loaded {loads:.0f} times.")


if __name__ == "__main__":
    main()
