"""A job embeds and scores as `LLM` does, and resumes to the same bytes."""

import shutil

from ebbtide import LLM
from tests.batch import jobs
from tests.batch.jobs import CHAT, read_lines, write_batch
from tests.checkpoints import edit_json

PASSAGES = [f"tide {number}" for number in range(600)]
LINES = [
    {"custom_id": name, "url": url, "body": body}
    for name, url, body in (
        ("score", "/score", {"text_1": "mud", "text_2": ["a", "b"]}),
        ("many", "/v1/embeddings", {"input": PASSAGES}),
        ("chat", CHAT, {"messages": [{"role": "user", "content": "Hi"}]}),
        ("rerank", "/v1/rerank", {"query": "mud", "documents": ["a", "b"]}),
        ("binary", "/v1/embeddings", {"input": "a", "encoding_format": "bytes"}),
        ("long", "/v1/embeddings", {"input": "cat " * 200}),
        (
            "tokens",
            "/pooling",
            {"input": "ebb", "task": "token_embed", "encoding_format": "base64"},
        ),
    )
]


def test_a_job_of_embeddings_and_scores_resumes_to_the_same_bytes(tmp_path, tiny_embedder):
    model = shutil.copytree(tiny_embedder, tmp_path / "model")
    source, output = write_batch(tmp_path / "in", LINES), tmp_path / "out"
    log = jobs.run(model, source, output, "--enable-log-requests").stderr.decode()
    assert "600 inputs that begin 'tide 0'" in log
    whole = output.read_bytes()
    lines = {line["custom_id"]: line for line in read_lines(output)}
    with LLM(model) as llm:
        vectors = [each.outputs.embedding for each in llm.embed(PASSAGES, use_tqdm=False)]
        scores = [each.outputs.score for each in llm.score("mud", ["a", "b"], use_tqdm=False)]
    bodies = {name: line["response"]["body"] for name, line in lines.items()}
    assert [each["embedding"] for each in bodies["many"]["data"]] == vectors
    assert [each["score"] for each in bodies["score"]["data"]] == scores
    assert bodies["rerank"]["results"][0]["relevance_score"] == max(scores)
    errors = {name: line["error"]["message"] for name, line in lines.items() if line["error"]}
    assert errors.keys() == {"chat", "binary", "long"}
    assert "no model that can generate text" in errors["chat"]

    output.write_bytes(whole[: whole.index(b"\n") + 100])
    assert b"after 1 lines" in jobs.run(model, source, output).stderr
    assert output.read_bytes() == whole

    edit_json(model / "config_sentence_transformers.json", default_prompt_name="query")
    assert b"pooling modules" in jobs.run(model, source, output, status=2).stderr
