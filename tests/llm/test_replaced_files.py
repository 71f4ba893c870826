"""An `LLM` whose files are replaced answers as a new one does."""

import pytest

from ebbtide import LLM, SamplingParams
from tests.checkpoints import write_checkpoint
from tests.gguf_files import convert
from tests.server.servers import wait_until
from tests.weights.replacing import write_unlike_model


def answer(llm):
    [output] = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    return output.prompt_token_ids, output.outputs[0].token_ids, llm.max_model_len


@pytest.mark.parametrize("is_gguf", [False, True])
@pytest.mark.parametrize("sleeps", [False, True])
def test_another_shape_context_and_tokenizer_are_followed(tmp_path, is_gguf, sleeps):
    def served():
        return convert(folder, tmp_path / "model.gguf") if is_gguf else folder

    folder = write_checkpoint(tmp_path / "model")
    with LLM(served(), unload_after_idle=0 if sleeps else 0.01) as llm:
        before = answer(llm)
        if sleeps:
            llm.sleep(2)
        wait_until(
            lambda: not any(each.loaded for each in llm._client.call("stats").models.values())
        )
        write_unlike_model(folder)
        with LLM(served()) as fresh:
            llm.wake_up()
            assert answer(llm) == answer(fresh) != before
