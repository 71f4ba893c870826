"""The page at `/`, in a real browser and against a real server."""

import base64
import contextlib
import json
import re

import pytest
from playwright.sync_api import expect

from tests.chat.formats import template_of, write_marked_checkpoint
from tests.checkpoints import edit_json, write_checkpoint
from tests.pictures import picture
from tests.server.servers import Server, wait_until
from tests.vision_checkpoints import save_vision_family

CHATS = "**/v1/chat/completions"
ENDLESS = {"structured_outputs": {"regex": "(ebb |flow )+"}, "min_tokens": 30_000}
ODD_NAME = '<img src=x> "wide"'
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
HOSTILE = (
    "<script>document.title='x'</script><img src=x onerror=alert(1)> <b onclick=a()>b</b>\n\n"
    "<pre><iframe src=//a.invalid></iframe></pre>\n\n<form action=/sleep><button>go</button>\n\n"
    "[j](javascript:alert(1)) [own](/sleep) ![leak](http://a.invalid/?secret)\n\n"
    '```"><svg onload=a()>\n</code><style>*{}</style>\n```'
)
MARKDOWN = (
    "# Tides\n\n**Two** a day, `mostly`:\n\n3. ebb\n4. flood\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n"
    "```python\ndef f():\n    return '<i>'\n```"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_llama):
    folder = tmp_path_factory.mktemp("page")
    tools = write_marked_checkpoint(folder / "tools")
    edit_json(tools / "tokenizer_config.json", chat_template=template_of("hermes"))
    # 32 KiB of KV for each token, so that a small burst shows.
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    wide = write_checkpoint(folder / "wide", **sizes)
    sees = save_vision_family(folder / "sees", "qwen3_vl")
    models = [
        {"model": str(long_llama), "served_model_name": "tiny", "max_num_batched_tokens": 64},
        {"model": str(tools), "served_model_name": "tools"},
        {"model": str(wide), "served_model_name": ODD_NAME, "enable_prefix_caching": False},
        {"model": str(sees), "served_model_name": "sees"},
    ]
    (folder / "serve.yaml").write_text(json.dumps({"models": models}))
    flags = ["--enable-admin-routes", "--memory-limit", "1GiB"]
    with Server(folder, "--config", folder / "serve.yaml", *flags) as server:
        yield server.ready()
        assert "Traceback" not in server.log
        assert "/metrics?" not in server.log


@pytest.fixture
def page(new_page, server):
    page = new_page(server.url)
    expect(page.get_by_label("Model", exact=True)).to_have_value("tiny")
    return page


def steer(page, **fields):
    """Adds fields to the page's requests, which are returned as the page sent them."""
    sent = []

    def add(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | fields))

    page.unroute(CHATS)
    page.route(CHATS, add)
    return sent


def ask(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.get_by_label("Reply").last


def ended(reply):
    expect(reply.get_by_role("button", name="Retry")).to_be_visible()
    return reply


def make_it_say(page, text):
    steer(page, structured_outputs={"choice": [text]})
    return ended(ask(page, "Hello"))


def set_fields(page, **values):
    page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    page.get_by_role("button", name="Save").click()


def test_a_chat_says_what_the_api_says_and_outlives_a_reload(page, server):
    letters = {"regex": "[a-z]{12}"}
    sent = steer(page, structured_outputs=letters)
    set_fields(page, system="Be brief. " * 5, temperature=0, max_tokens=40)
    first = ended(ask(page, "Hello")).locator(".content").inner_text()
    reply = ended(ask(page, "And then?"))

    assert [each["content"] for each in sent[1]["messages"][1:]] == ["Hello", first, "And then?"]
    whole = server.chat(messages=sent[1]["messages"], structured_outputs=letters, max_tokens=40)
    expected = whole.json["choices"][0]["message"]["content"]
    expect(reply.locator(".content")).to_have_text(expected)
    facts = rf"tiny · \d+ tokens.* [1-9]\d* of {whole.json['usage']['prompt_tokens']} prompt tokens"
    expect(reply.locator(".facts")).to_have_text(re.compile(facts))

    shown = page.locator("#messages").inner_text()
    page.reload()
    expect(page.locator("#messages")).to_have_text(shown, use_inner_text=True)
    page.get_by_role("button", name="New").click()
    expect(page.get_by_label("Reply")).to_have_count(0)
    page.get_by_role("button", name="Hello", exact=True).click()
    expect(page.get_by_label("Reply")).to_have_count(2)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete Hello").click()
    expect(page.locator("#conversations li")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("tiny")
    expect(page.get_by_label("Reply")).to_have_count(0)


def test_a_reply_streams_until_it_is_stopped_and_can_be_retried(page, server):
    sent = steer(page, **ENDLESS)
    reply = ask(page, "Go on")
    expect(reply.locator(".content")).to_contain_text(re.compile("ebb|flow"))
    assert server.metric("vllm:num_requests_running") == 1
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    page.get_by_role("button", name="Stop").click()
    expect(ended(reply).locator(".facts")).to_contain_text("Stopped")
    server.wait_until_idle()
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1

    retried = steer(page, structured_outputs={"choice": ["Again"]})
    reply.get_by_role("button", name="Retry").click()
    expect(page.get_by_label("Reply").locator(".content")).to_have_text(["Again"])
    assert retried == sent


def test_a_long_prompt_shows_its_progress_and_one_too_long_can_be_edited(page):
    reply = ended(ask(page, "7" * 40_000))
    expect(reply.get_by_role("alert")).to_contain_text("32,768")
    page.get_by_role("button", name="Edit").click()
    expect(page.get_by_label("Message", exact=True)).to_have_value("7" * 40_000)
    reply = ask(page, "7" * 32_000)
    expect(reply).to_contain_text(re.compile(r"Reading the prompt: [\d,]+ of 32,0\d\d tokens"))
    page.keyboard.press("Escape")
    expect(ended(reply).locator(".facts")).to_contain_text("Stopped")
    expect(page.get_by_label("You")).to_have_count(1)


def test_markdown_becomes_elements_and_html_stays_text(page):
    content = make_it_say(page, MARKDOWN).locator(".content")
    expect(
        content.locator("h1, strong, ol[start='3'] li, td[align=right], .hljs-string")
    ).to_have_text(["Tides", "Two", "ebb", "flood", "2", "'<i>'"])
    content = make_it_say(page, HOSTILE).locator(".content")
    for line in HOSTILE.split("\n\n")[:3]:
        expect(content).to_contain_text(line)
    tags = content.evaluate("node => [...node.querySelectorAll('*')].map(each => each.localName)")
    assert set(tags) == {"p", "a", "figure", "figcaption", "span", "button", "pre", "code"}
    links = content.evaluate("node => [...node.querySelectorAll('[href]')].map(each => each.href)")
    assert links == ["http://a.invalid/?secret"]
    assert page.title() == "Ebbtide"


def test_the_policy_would_stop_what_the_sanitiser_missed(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    page.close()


def test_thinking_is_folded_and_a_call_takes_its_result(page):
    page.get_by_label("Model", exact=True).select_option("tools")
    schema = {"type": "object", "properties": {"port": {"const": "Brest"}}, "required": ["port"]}
    tool = {"name": "tide", "parameters": schema | {"additionalProperties": False}}
    set_fields(page, tools=json.dumps([{"type": "function", "function": tool}]))
    steer(page, tool_choice="required", parallel_tool_calls=False, temperature=0)
    reply = ended(ask(page, "When is low water?"))
    expect(reply.locator("figure")).to_contain_text(re.compile("Tool call: tide.*Brest", re.S))

    deltas = [{"reasoning": "It is "}, {"reasoning": "at six."}, {"content": "Six."}]
    chunks = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    body = "".join(f"data: {chunk}\n\n" for chunk in (*chunks, "[DONE]"))
    page.route(CHATS, lambda route: route.fulfill(body=body))
    reply.get_by_label("Result of tide").fill("06:00")
    with page.expect_request(CHATS) as sent:
        reply.get_by_role("button", name="Send the results").click()
    *_, call, result = sent.value.post_data_json["messages"]
    assert result == {
        "role": "tool",
        "tool_call_id": call["tool_calls"][0]["id"],
        "content": "06:00",
    }
    expect(page.get_by_label("Reply")).to_have_count(2)
    expect(ended(reply).get_by_text("It is at six.")).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(reply.get_by_text("It is at six.")).to_be_visible()


def test_an_image_reaches_the_model_and_outlives_a_reload(page, server, tmp_path):
    expect(page.get_by_role("button", name="Image")).to_be_hidden()
    page.get_by_label("Model", exact=True).select_option("sees")
    picture(48, 32).save(tmp_path / "shore.png")
    (tmp_path / "broken.png").write_bytes(b"text")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    chooser.value.set_files([tmp_path / "shore.png", tmp_path / "broken.png"])
    expect(page.locator("#notice")).to_contain_text("broken.png is not an image")
    fields = {"temperature": 0, "structured_outputs": {"regex": "[a-z]{12}"}, "max_tokens": 20}
    sent = steer(page, **fields)
    reply = ended(ask(page, "What is this?"))

    [image, _] = sent[0]["messages"][0]["content"]
    data = base64.b64decode(image["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert data == (tmp_path / "shore.png").read_bytes()
    whole = server.chat(model="sees", messages=sent[0]["messages"], **fields).json
    expect(reply.locator(".content")).to_have_text(whole["choices"][0]["message"]["content"])
    page.reload()
    expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 48)
    expect(page.get_by_label("Model", exact=True)).to_have_value("sees")


def newest_height_of_live_kv(page):
    """In pixels of its colour, at the chart's right edge."""
    return page.evaluate("""() => {
        const canvas = document.querySelector("#chart canvas");
        const entry = [...document.querySelectorAll("#legend li")]
            .find((each) => each.textContent.startsWith("KV in use"));
        if (!entry) return 0;
        const colour = entry.firstChild.style.backgroundColor.match(/\\d+/g).join();
        const edge = canvas.parentElement.querySelector(".u-over");
        const x = edge.offsetLeft + edge.offsetWidth - 2;
        const { data } = canvas.getContext("2d").getImageData(x, 0, 1, canvas.height);
        let count = 0;
        for (let at = 0; at < data.length; at += 4) {
            count += data.slice(at, at + 3).join() === colour;
        }
        return count;
    }""")


def test_the_chart_rises_and_falls_with_a_burst(page, server):
    page.get_by_role("link", name="Machine").click()
    expect(page.locator("#legend")).to_contain_text("Limit1.00 GiB")
    assert newest_height_of_live_kv(page) == 0
    with contextlib.ExitStack() as burst:
        fields = {"model": ODD_NAME, "max_tokens": 300, "ignore_eos": True}
        for number in range(32):
            burst.callback(server.start(prompt=[5 + number] * 100, **fields).close)
        wait_until(lambda: server.metric("ebbtide:kv_memory_bytes", state="live") > 64 << 20)
        with server.paused():
            wait_until(lambda: newest_height_of_live_kv(page) > 8, "the chart to rise")
            card = page.locator("#model-cards li", has_text=ODD_NAME)
            expect(card).to_contain_text(re.compile(r"Running[1-9].*KV in use[1-9]\d+ MiB"))
    wait_until(lambda: newest_height_of_live_kv(page) == 0, "the chart to fall")
    page.get_by_label("Split the chart").select_option("model")
    expect(page.locator("#legend")).to_contain_text(ODD_NAME)


def test_an_administrator_unloads_and_loads_a_model(page, server):
    page.get_by_role("link", name="Machine").click()
    page.get_by_role("button", name="Unload tools").click()
    expect(page.locator("#model-cards li", has_text="tools")).to_contain_text("not loaded")
    assert server.get("/v1/models/tools").json["loaded"] is False
    page.get_by_role("button", name="Load tools", exact=True).click()
    expect(page.get_by_role("button", name="Unload tools")).to_be_visible()
    assert server.get("/v1/models/tools").json["loaded"] is True


def test_it_fits_a_phone_in_the_dark(new_page, server):
    page = new_page(server.url, color_scheme="dark", **PHONE)
    steer(page, structured_outputs={"choice": ["x" * 200 + "\n\n```\n" + "y" * 200 + "\n```"]})
    expect(page.get_by_label("Model", exact=True)).to_have_value("tiny")
    page.get_by_label("Message", exact=True).fill("z" * 200)
    page.get_by_role("button", name="Send").tap()
    ended(page.get_by_label("Reply"))
    overflows = """() => [document.documentElement, ...document.querySelectorAll("main, #scroller")]
        .some((each) => each.scrollWidth > Math.min(each.clientWidth, 360))"""
    assert not page.evaluate(overflows)
    page.get_by_role("link", name="Machine").tap()
    expect(page.locator("#model-cards li")).not_to_have_count(0)
    assert not page.evaluate(overflows)
    expect(page.locator("body")).to_have_css("color-scheme", "dark")
    page.get_by_label("Colours").select_option("light")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_it_asks_for_keys_and_tells_when_the_server_has_gone(new_page, launch):
    keys = ("--api-key", "pässword", "--admin-api-key", "root", "--enable-admin-routes")
    server = launch(*keys, "--root-path", "/llm").ready()
    page = new_page(f"{server.url}/llm")

    def give(key, after):
        expect(page.locator("#key")).to_be_visible()
        expect(page.locator("#key-reason")).to_contain_text(after)
        page.keyboard.type(key + "\n")

    give("wrong", after="needs an API key")
    give("pässword", after="refused that key")
    expect(page.get_by_label("Model", exact=True)).to_have_value("tiny")
    assert "ssword" not in page.evaluate("JSON.stringify(localStorage)")
    page.get_by_role("link", name="Machine").click()
    page.get_by_role("button", name="Unload tiny").click()
    give("root", after="administrator")
    expect(page.locator("#model-cards")).to_contain_text("not loaded")

    page.get_by_role("link", name="Chat").click()
    steer(page, **ENDLESS)
    reply = ask(page, "Go on")
    expect(reply.locator(".content")).to_contain_text(re.compile("ebb|flow"))
    server.__exit__()
    expect(ended(reply).get_by_role("alert")).to_contain_text("connection was lost")
    expect(reply.locator(".content")).to_contain_text(re.compile("ebb|flow"))
    expect(page.locator("#offline")).to_be_visible()

    launch(*keys, "--root-path", "/llm", "--port", server.port).ready()
    expect(page.locator("#offline")).to_be_hidden()
    steer(page, structured_outputs={"choice": ["Back"]})
    reply.get_by_role("button", name="Retry").click()
    expect(reply.locator(".content")).to_have_text("Back")


def test_line_breaks_ranges_and_formulas_stay_as_they_were_written(page):
    lines = ["5~10 or 20~30", "2*3*4, x**2 + y**2", r"\(\{a\} < b\) and $a *b* \, c$", "$5, **$6**"]
    formula = "a \\\\\n- b"
    content = make_it_say(page, "\n".join([*lines, r"\[", formula, r"\]", "~~gone~~ *it*s"]))
    assert content.locator("p").first.inner_text() == "\n".join(lines).replace("**$6**", "$6")
    assert content.locator("pre").inner_text() == formula + "\n"
    expect(content.locator("strong, del, em")).to_have_text(["$6", "gone", "it"])


def test_two_tabs_on_one_conversation_lose_no_turn(page, server):
    def say(tab, text, turns):
        steer(tab, structured_outputs={"choice": ["Yes"]})
        ask(tab, text)
        expect(tab.get_by_label("Reply")).to_have_count(turns)
        ended(tab.get_by_label("Reply").last)

    say(page, "first", 1)
    other = page.context.new_page()
    other.goto(server.url)
    expect(other.get_by_label("Model", exact=True)).to_have_value("tiny")
    say(other, "second", 2)
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator(".bubble")).to_have_text(["first", "second"])
    say(page, "here", 3)
    say(other, "there", 3)  # which has not been told
    for tab, last in ((page, "here"), (other, "there")):
        tab.reload()
        expect(tab.locator(".bubble")).to_have_text(["first", "second", last])
        expect(tab.locator("#conversations li")).to_have_count(2)


def test_a_gpus_limit_is_not_compared_with_the_hosts_memory(page, server):
    metrics = server.get("/metrics").body.decode().replace('device="cpu"', 'device="cuda"')
    metrics = re.sub(r"(?m)^(ebbtide:memory_charged_bytes) .*", rf"\1 {777 << 20}", metrics)
    page.get_by_role("link", name="Machine").click()
    expect(page.locator("#legend")).to_contain_text("Resident")
    page.route("**/metrics?quiet", lambda route: route.fulfill(body=metrics))
    expect(page.locator("#gauge")).to_have_text("GPU: 777 MiB of 1.00 GiB")
    expect(page.locator("#legend")).not_to_contain_text("Resident")
