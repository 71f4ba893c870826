"""What a job makes of the files that an earlier run left. A stand-in answers the requests."""

import itertools
import json
import shutil

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.batch import lines
from ebbtide.batch.job import JobOptions, run_job
from ebbtide.batch.record import EngineFacts
from ebbtide.types.errors import EbbtideError, SettingsError
from tests.batch.jobs import completion, read_lines, write_batch
from tests.checkpoints import edit_json, write_checkpoint
from tests.config.command_line import serve_settings

REQUESTS = [completion("a"), b"{broken", completion("b"), completion("a"), completion("c")]
FACTS = EngineFacts(1024, "cpu")


class Crash(Exception):
    pass


class Echo(msgspec.Struct):
    body: msgspec.Raw


class Folder:
    """A job's files."""

    def __init__(self, path, model):
        self.model = model
        self.input = write_batch(path / "in.jsonl", REQUESTS)
        self.output = path / "out.jsonl"
        self.record = path / "out.jsonl.resume"

    def run(self, flags="", *, crash_after=None, facts=FACTS, meanwhile=None, **options):
        """Returns how many requests were answered."""
        answered = []

        def answer(job):
            self.job = job
            job.confirm(facts)
            if meanwhile:
                meanwhile()
            for request in itertools.islice(job.requests, crash_after):
                answered.append(request)
                if request.fault:
                    job.write(lines.error_answer(request, job.seed, request.fault))
                else:
                    line = lines.reply_line(request, job.seed, Echo(msgspec.Raw(request.body)))
                    job.write(lines.Answer(b"".join(line), None, request.line_number))
            if crash_after is not None:
                raise Crash

        given = serve_settings(f"'{self.model}' --served-model-name tiny {flags}")
        run_job(JobOptions(str(self.input), str(self.output), **options), given, answer)
        return len(answered)

    def begin(self, flags=""):
        with pytest.raises(Crash):
            self.run(flags, crash_after=2)

    def is_refused(self, cause, flags="", **options):
        files = [path for path in (self.input, self.output, self.record) if path.exists()]
        before = [path.read_bytes() for path in files]
        with pytest.raises(SettingsError, match=cause):
            self.run(flags, **options)
        return [path.read_bytes() for path in files] == before


@pytest.fixture
def folder(tmp_path, tiny_llama):
    return Folder(tmp_path, shutil.copytree(tiny_llama, tmp_path / "model"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_llama):
    folder = Folder(tmp_path_factory.mktemp("finished"), tiny_llama)
    assert folder.run() == len(REQUESTS)
    return folder, folder.output.read_bytes()


@settings(max_examples=60)
@given(data=st.data())
def test_an_output_cut_anywhere_is_completed_with_only_what_it_lacks(finished, data):
    folder, whole = finished
    ends = list(itertools.accumulate(map(len, whole.splitlines(keepends=True))))
    near_ends = [end - back for end in ends for back in (0, 1)]
    kept = whole[: data.draw(st.integers(0, len(whole)) | st.sampled_from(near_ends))]
    # A loss of power can leave a hole, with later blocks behind it.
    folder.output.write_bytes(kept + data.draw(st.sampled_from([b"", b"\0" * 9, b"\0" + whole])))
    assert folder.run() == len(REQUESTS) - kept.count(b"\n")
    assert folder.output.read_bytes() == whole


def test_a_duplicate_is_known_across_a_resume(folder):
    folder.begin()
    folder.run()
    codes = [line["error"] and line["error"]["code"] for line in read_lines(folder.output)]
    assert codes == [None, "invalid_json_line", None, "duplicate_custom_id", None]
    assert folder.job.progress.num_failed == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seed 1", "--seed was 0 and is 1"),
        ("-q int8", '--quantization was unset and is "int8"'),
        ("--kv-cache-dtype int8", "--kv-cache-dtype"),
        ("--dtype half", "--dtype"),
        ("-tp 2", "--tensor-parallel-size was 1 and is 2"),
        ("--max-model-len 512", "--max-model-len"),
        ("--served-model-name other", "--served-model-name"),
        ("--response-role bot", "--response-role"),
        ("--max-body-bytes 1MiB", "--max-body-bytes"),
        ("--tool-call-parser mistral", "--tool-call-parser"),
        ("--default-chat-template-kwargs.enable_thinking false", "--default-chat-template-kwargs"),
        ("--chat-template '{{ messages }}'", "its chat template"),
        ("--override-generation-config.temperature 0.5", "its generation config"),
        ("--hf-overrides.rope_theta 5", "its config"),
        ("--load-format dummy", "its weights"),
        ("--skip-tokenizer-init", "its tokenizer"),
    ],
)
def test_a_setting_that_changes_answers_is_refused(folder, flags, cause):
    folder.begin()
    assert folder.is_refused(cause, flags)


def test_another_instruction_set_or_device_is_refused(folder, monkeypatch):
    monkeypatch.delenv("EBBTIDE_ISA", raising=False)
    folder.begin()
    assert folder.is_refused('--device was "cpu" and is "cuda"', facts=EngineFacts(1024, "cuda"))
    monkeypatch.setenv("EBBTIDE_ISA", "portable")
    assert folder.is_refused("EBBTIDE_ISA was unset")


def test_what_changes_no_answer_may_differ(folder, tmp_path):
    folder.begin()
    folder.model = folder.model.rename(tmp_path / "moved")
    folder.input = write_batch(tmp_path / "saved again", REQUESTS, b"\xef\xbb\xbf", b"\r\n\r\n")
    flags = (
        "--max-num-seqs 3 --max-num-batched-tokens 64 --block-size 32 --no-enable-prefix-caching "
        "--num-threads 1 --memory-limit 1GiB --preemption-mode swap --speculative-config off "
        "--enforce-eager --device cpu --dtype bfloat16 --kv-cache-dtype bfloat16 --seed 0 "
        "--max-model-len 1024 --generation-config vllm --hf-token secret"
    )
    assert folder.run(flags) == len(REQUESTS) - 2


def test_a_resume_keeps_the_first_runs_context_and_date(folder):
    with pytest.raises(Crash):
        folder.run("--hf-token hf_secret", crash_after=1, facts=EngineFacts(600, "cpu"))
    first = folder.job
    folder.run(facts=EngineFacts(600, "cpu"))
    assert folder.job.settings.models[0].model.max_model_len == 600
    assert folder.job.today == first.today
    assert "hf_secret" not in folder.record.read_text()


@pytest.mark.parametrize(
    "requests",
    [REQUESTS[:-1], [*REQUESTS, completion("d")], [*REQUESTS[:-1], completion("c", n=2)]],
)
def test_another_input_is_refused_even_if_the_job_is_finished(folder, requests):
    folder.run()
    write_batch(folder.input, requests)
    assert folder.is_refused("the input file changed")


def test_another_model_at_the_same_path_is_refused(folder, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages }}")
    flags = f"--chat-template '{template}'"
    folder.begin(flags)
    weights = folder.model / "model.safetensors"
    stored = weights.read_bytes()
    weights.write_bytes(stored[:-1] + bytes([stored[-1] ^ 1]))
    assert folder.is_refused("differs in its weights\\.", flags)
    weights.write_bytes(stored)
    edit_json(folder.model / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert folder.is_refused("differs in its tokenizer\\.", flags)
    write_checkpoint(folder.model)
    template.write_text("{{ messages[0] }}")
    assert folder.is_refused("differs in its chat template\\.", flags)


def test_a_model_that_is_replaced_as_it_loads_is_refused(folder):
    folder.begin()
    write_checkpoint(folder.model, seed=1)
    with pytest.raises(SettingsError, match="files changed while it was loaded"):
        folder.job.confirm(FACTS)


def test_a_hub_model_is_known_by_its_commit_and_needs_no_weights(folder, tmp_path):
    repository = tmp_path / "hub" / "models--team--tiny"
    (repository / "refs").mkdir(parents=True)
    for commit in ("b" * 40, "a" * 40):
        shutil.copytree(folder.model, repository / "snapshots" / commit)
    folder.model, flags = "team/tiny", f"--download-dir '{tmp_path / 'hub'}'"
    (repository / "refs" / "main").write_text("a" * 40)
    folder.begin(flags)
    assert folder.job.settings.models[0].model.revision == "a" * 40
    (repository / "refs" / "main").write_text("b" * 40)
    assert folder.is_refused("differs in its weights", flags)
    assert folder.run(f"{flags} --revision {'a' * 40}") == len(REQUESTS) - 2


@pytest.mark.parametrize("order", [[1, 0, 2], [0, 2], [0, 0], [0, None, 1], [0, 1, 2, 3, 4, 4]])
def test_an_edited_output_is_refused(folder, order):
    folder.run()
    written = folder.output.read_bytes().splitlines(keepends=True)
    folder.output.write_bytes(b"".join(b"a note\n" if at is None else written[at] for at in order))
    wrong = next(place for place, at in enumerate(order) if place != at)
    assert folder.is_refused(f"its line {wrong + 1} is not the one that the job wrote")


def test_a_record_that_cannot_be_trusted_is_refused(folder):
    folder.begin()
    record = json.loads(folder.record.read_text())
    assert record["format_version"] == 1
    folder.record.write_text(json.dumps({"format_version": 2}))
    assert folder.is_refused("has format version 2")
    folder.record.write_text(json.dumps(record)[:-9])
    assert folder.is_refused("is damaged")
    folder.record.unlink()
    assert folder.is_refused("is not empty, and out.jsonl.resume is not beside it")


def test_overwriting_or_removing_the_output_starts_again(folder):
    folder.begin()
    assert folder.run("--seed 1", overwrite=True) == len(read_lines(folder.output)) == len(REQUESTS)
    folder.output.unlink()
    assert folder.run("--seed 2") == len(read_lines(folder.output)) == len(REQUESTS)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_the_input_is_never_written_to(folder, link):
    getattr(folder.output, link)(folder.input)
    assert folder.is_refused("out.jsonl is read as .*in.jsonl", overwrite=True)
    folder.output.unlink()
    folder.input = folder.input.rename(folder.record)
    assert folder.is_refused("out.jsonl.resume is read, and would be overwritten", overwrite=True)


def test_a_job_that_cannot_run_leaves_the_earlier_output_whole(folder):
    def fail_to_load(job):
        raise Crash

    folder.begin()
    before = folder.output.read_bytes(), folder.record.read_bytes()
    options = JobOptions(str(folder.input), str(folder.output), overwrite=True)
    with pytest.raises(Crash):
        run_job(options, serve_settings(f"'{folder.model}'"), fail_to_load)
    assert (folder.output.read_bytes(), folder.record.read_bytes()) == before
    assert folder.run() == len(REQUESTS) - 2


@pytest.mark.parametrize("name", ["model/tokenizer.json", "model/model.safetensors", "job.yaml"])
def test_the_model_and_the_config_are_never_written_to(folder, tmp_path, name):
    (tmp_path / "job.yaml").write_text("seed: 0")
    folder.output.hardlink_to(tmp_path / name)
    assert folder.is_refused("overwritten", overwrite=True, config_file=f"{tmp_path}/job.yaml")


@pytest.mark.parametrize("private", ["in.jsonl", "job.yaml"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_an_output_and_its_record_are_as_private_as_their_source(folder, private, is_resumed):
    config = folder.input.with_name("job.yaml")
    config.write_text("seed: 0")
    if is_resumed:
        folder.begin()
        folder.output.chmod(0o644)
    folder.input.with_name(private).chmod(0o600)
    folder.run(config_file=str(config))
    assert [path.stat().st_mode & 0o777 for path in (folder.output, folder.record)] == [0o600] * 2


@pytest.mark.parametrize("flags", ["", "--enable-log-requests"])
def test_a_faulty_line_is_quoted_in_the_log_only_if_asked_for(folder, caplog, flags):
    wrong_types = [completion("a") | {field: ["my diary"]} for field in ("custom_id", "url")]
    write_batch(folder.input, [b"my diary", *wrong_types])
    folder.run(flags)
    assert caplog.text.count("of the input failed") == 3
    assert caplog.text.count("my diary") == (3 if flags else 0)
    assert folder.output.read_text().count("my diary") >= 3


def test_a_second_job_on_the_same_output_is_refused(folder):
    def second_job():
        assert folder.is_refused("another job is writing", overwrite=True)

    folder.begin()
    assert folder.run(meanwhile=second_job) == len(REQUESTS) - 2


def test_an_output_that_is_removed_under_the_job_is_no_success(folder):
    with pytest.raises(EbbtideError, match="removed or replaced"):
        folder.run(meanwhile=folder.output.unlink)


def test_a_full_device_is_named(folder):
    folder.output = "/dev/full"
    with pytest.raises(EbbtideError, match="cannot write to /dev/full: No space left on device"):
        folder.run()


def test_an_empty_input_gives_an_empty_output(folder):
    folder.input.write_bytes(b"\xef\xbb\xbf\r\n")
    assert folder.run() == 0
    assert folder.output.read_bytes() == b""
