"""Images over HTTP, from each protocol's own client, give what `LLM` gives for the same chat."""

import asyncio
import contextlib
import json

import anthropic
import openai
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.types.sizes import MIB
from tests.batch import jobs
from tests.multimodal.hosts import IMAGE, image_host
from tests.pictures import data_url, in_base64, picture, png_claiming, saved, url_part, user
from tests.server.servers import Reply, Server, text_of, wait_until
from tests.server.watching import within
from tests.vision_checkpoints import save_vision_family

LIMIT = 700 * MIB
CAT, DOG = picture(64, 48), picture(40, 90, seed=1)
# The reply is then the letters in the order of their chances, which any change of an image moves.
LETTERS = {"allowed_token_ids": list(range(67, 93)), "frequency_penalty": 2, "presence_penalty": 2}
GREEDY = SamplingParams(max_tokens=8, temperature=0, **LETTERS)
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
AFTER_A_TOOL = [
    user(CAT, "Look."),
    {"role": "assistant", "tool_calls": [CALL]},
    user("Here:", DOG) | {"role": "tool", "tool_call_id": "1"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    text = {"max_position_embeddings": 1024}
    return save_vision_family(tmp_path_factory.mktemp("model"), "qwen3_vl", text=text)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, num_threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    media = tmp_path_factory.mktemp("media")
    flags = ("--served-model-name", "tiny", "--memory-limit", LIMIT, "--num-threads", 1)
    flags += ("--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", media)
    with Server(media, folder, *flags) as server:
        server.media = media
        yield server.ready()
        assert "Traceback" not in server.log


def answer_of(llm, messages, params=GREEDY):
    [output] = llm.chat(messages, params, use_tqdm=False)
    return output.outputs[0].text, len(output.prompt_token_ids)


def chat(server, *items, **fields):
    return server.chat(user(*items)["content"], **LETTERS | fields)


def text_in(reply):
    return reply.json["choices"][0]["message"]["content"]


def test_python_takes_an_image_as_an_object_a_url_or_attached_to_a_prompt(llm):
    expected = answer_of(llm, [user(CAT, "What?")])
    assert expected[0] != answer_of(llm, [user(picture(64, 48, seed=3), "What?")])[0]
    as_object = [user({"type": "image_pil", "image_pil": CAT}, "What?")]
    assert answer_of(llm, as_object) == expected
    assert llm.count_chat_tokens(as_object) == expected[1]
    prompt = {"prompt": llm.chat(as_object, use_tqdm=False)[0].prompt}
    prompt["multi_modal_data"] = {"image": CAT}
    [output] = llm.generate(prompt, GREEDY, use_tqdm=False)
    assert (output.outputs[0].text, len(output.prompt_token_ids)) == expected
    [smaller] = llm.generate(prompt, use_tqdm=False, mm_processor_kwargs={"max_pixels": 1024})
    assert len(smaller.prompt_token_ids) == expected[1] - 48 + 12
    counts = {each.name: each for each in llm.get_metrics()}
    assert counts["ebbtide:images_encoded"].value >= 3


def test_chat_and_tokenize(server, llm):
    text, length = answer_of(llm, AFTER_A_TOOL)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    asked = {"model": "tiny", "messages": AFTER_A_TOOL, "max_tokens": 8, "temperature": 0}
    reply = client.chat.completions.create(**asked, extra_body=LETTERS)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, length)
    assert text_of(server.chat(messages=AFTER_A_TOOL, stream=True, **LETTERS).chunks) == text
    assert server.post("/tokenize", {"messages": AFTER_A_TOOL}).json["count"] == length
    smaller = {"messages": AFTER_A_TOOL, "mm_processor_kwargs": {"max_pixels": 1024}}
    assert server.chat(**smaller).json["usage"]["prompt_tokens"] < length


def test_a_last_message_with_an_image_can_be_continued_and_echoed(server):
    assert text_in(chat(server, CAT, "Look.", echo=True)) == text_in(chat(server, CAT, "Look."))
    asked = ("One", "two", CAT, "three")
    continued = text_in(chat(server, *asked, continue_final_message=True))
    echoed = text_in(chat(server, *asked, continue_final_message=True, echo=True))
    assert echoed == f"One\ntwo\nthree{continued}"


def test_responses_keep_their_images_and_a_later_turn_encodes_only_the_new_one(server, llm):
    def image(each):
        return {"type": "input_image", "image_url": data_url(each), "detail": "auto"}

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    common = {"model": "tiny", "max_output_tokens": 8, "temperature": 0}
    common["extra_body"] = LETTERS | {"cache_salt": "responses"}
    question = {"role": "user", "content": [image(CAT), {"type": "input_text", "text": "Look."}]}
    first = client.responses.create(input=[question], **common)
    assert first.output_text == answer_of(llm, AFTER_A_TOOL[:1])[0]
    encoded = server.metric("ebbtide:images_encoded_total")
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = [{"type": "input_text", "text": "Here:"}, image(DOG)]
    result = {"type": "function_call_output", "call_id": "1", "output": output}
    second = client.responses.create(input=[call, result], previous_response_id=first.id, **common)
    messages = [AFTER_A_TOOL[0], AFTER_A_TOOL[1] | {"content": first.output_text}, AFTER_A_TOOL[2]]
    assert (second.output_text, second.usage.input_tokens) == answer_of(llm, messages)
    assert server.metric("ebbtide:images_encoded_total") == encoded + 1
    assert server.metric("ebbtide:model_memory_bytes", use="vision_tower") > 0


def test_messages_and_count_tokens(server, llm):
    def image(each):
        source = {"type": "base64", "media_type": "image/png", "data": in_base64(each)}
        return {"type": "image", "source": source, "cache_control": {"type": "ephemeral"}}

    result = [{"type": "text", "text": "Here:"}, image(DOG)]
    messages = [
        {"role": "user", "content": [image(CAT), {"type": "text", "text": "Look."}]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}],
        },
    ]
    text, length = answer_of(llm, AFTER_A_TOOL, SamplingParams(max_tokens=8, temperature=0))
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    assert client.messages.count_tokens(model="tiny", messages=messages).input_tokens == length
    reply = client.messages.create(
        model="tiny", messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    assert reply.content[0].text == text
    messages[2]["content"][0]["content"][1] = image(b"junk")
    error = server.post("/v1/messages", {"messages": messages}).error
    assert error["message"].startswith("messages[2].content[0].content[1] is no image")


def test_allowed_urls_work_and_a_slow_host_holds_up_no_other_request(server):
    expected = text_in(chat(server, IMAGE))
    (server.media / "cat.png").write_bytes(IMAGE)
    assert text_in(chat(server, url_part((server.media / "cat.png").as_uri()))) == expected
    with image_host() as host, contextlib.ExitStack() as stack:
        body = {"messages": [user(url_part(f"{host.url}/held"))], "max_tokens": 8, "temperature": 0}
        held = [server.send("POST", "/v1/chat/completions", body | LETTERS) for _ in range(5)]
        for connection in held:
            stack.callback(connection.close)
        wait_until(lambda: len(host.paths) == 5)
        assert text_in(chat(server, url_part(f"{host.url}/to/%2Fimage"))) == expected
        host.may_answer.set()
        assert [text_in(Reply.read(each.getresponse())) for each in held] == [expected] * 5
        refused = chat(server, url_part(f"http://localhost:{host.server_port}/image"))
        assert (refused.status, refused.error["param"]) == (400, "messages[0].content[0]")


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_image_gets_a_400_that_names_it(server, stream):
    for data, cause in (
        (saved(CAT)[:-50], "cut short"),
        (png_claiming(20_000, 20_000), "the limits are"),
        (png_claiming(16_000, 16_000), "--memory-limit"),
    ):
        reply = chat(server, "a", data, stream=stream)
        assert reply.status == 400
        assert reply.error["message"].startswith("messages[0].content[1]")
        assert cause in reply.error["message"]
    reply = chat(server, "a", png_claiming(64, 64), stream=stream)
    assert reply.status == (200 if stream else 400)
    assert b"messages[0].content[1] cannot be read as PNG" in reply.body


def test_photos_of_48_megapixels_at_once_stay_within_the_limit(server):
    """Each body is past the usual 16 MiB, and has a character that widens its text."""
    photo = saved(picture(504, 378).resize((8064, 6048), 0), "JPEG", orientation=6)
    bodies = [
        json.dumps({"messages": [user(photo + bytes([number]) * 13 * MIB, "😀")], "max_tokens": 1})
        for number in range(2)
    ]

    async def ask_all():
        post = (asyncio.to_thread(server.post, "/v1/chat/completions", each) for each in bodies)
        return [reply.status for reply in await asyncio.gather(*post)]

    with within(server, LIMIT) as peaks:
        statuses = asyncio.run(ask_all())
    assert {200} <= set(statuses) <= {200, 429}
    assert peaks[0] > 8064 * 6048 * 4
    assert server.chat("x" * 17 * MIB).status == 413


def test_a_batch_job(folder, llm, tmp_path):
    lines = [
        jobs.chat(name, messages=[user(data)], temperature=0, **LETTERS)
        for name, data in (("large", saved(CAT) + bytes(13 * MIB)), ("bad", png_claiming(9, 9)))
    ]
    jobs.run(folder, jobs.write_batch(tmp_path / "in", lines), tmp_path / "out")
    large, bad = jobs.read_lines(tmp_path / "out")
    content = large["response"]["body"]["choices"][0]["message"]["content"]
    assert content == answer_of(llm, [user(CAT)])[0]
    assert "cannot be read as PNG" in json.dumps(bad)
