"""Response templates of every shape, each with a reply as its model would write it."""

CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
THINKING = {"open": "<plan>", "close": "</plan>"}
TEXT = {"close": "<|im_end|>"}
VALUE = r"<arg (?P<key>\w+)>\s*(?P<value>.*?)\s*</arg>"
ARGUMENTS = {"a": 1, "s": 'say "hi"\n<b>', "l": [{"k": None}]}
JSON = '{"a": 1, "s": "say \\"hi\\"\\n<b>", "l": [{"k": null}]}'
TAGS = '\n<arg a>1</arg>\n<arg s>\nsay "hi"\n<b>\n</arg><arg l>[{"k": null}]</arg>\n'


def template(content="json", thinking=THINKING, text=TEXT, **calls):
    calls = {"content": content, "repeats": True, "transform": CALL} | calls
    if "close_pattern" not in calls:
        calls["close"] = "</run>"
    if "open" not in calls:
        calls.setdefault("open_pattern", r"\s*<run\b[^>]*?\bname=(?P<name>\w+)>")
    fields = {"thinking": thinking, "tool_calls": calls, "content": text}
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


def each(name, arguments):
    function = {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}
    transform = {"type": "function", "function": function}
    return {"open": "<run>", "repeats": False, "transform_each": True, "transform": transform}


def named(body):
    return f"<plan>\nHm.\n</plan>\nWait.\n<run name=add>{body}</run>\n<run name=add>{body}</run>"


def listed(body):
    return f"<plan>Hm.</plan>Wait.<run> [{body}, {body}]</run>"


LAX_JSON = {"name": "json", "args": {"allow_non_json": True}}
QUOTES = {"unquoted_keys": True, "string_delims": [["«", "»"]]}
# Calls stream in these, and a grammar can hold them.
USUAL = {
    "name in the marker": (template(), named(JSON)),
    "own quotes": (template(content_args=QUOTES), named('{a:1,s:«say "hi"\n<b>»,l:[{k:null}]}')),
    "object": (
        template(open="<run>", transform={"type": "function", "function": "{content}"}),
        named(f'{{"name": "add", "arguments": {JSON}}}').replace(" name=add", ""),
    ),
    "list": (
        template(**each("tool", "with")),
        listed(f'{{"id": 0, "tool": "add", "with": {JSON}}}'),
    ),
    "tags": (template("xml-inline", content_args={"tag_pattern": VALUE}), named(TAGS)),
    "tags of json": (
        template("xml-inline", content_args={"tag_pattern": VALUE, "value_parser": LAX_JSON}),
        named(TAGS),
    ),
    "python": (
        template("python-call-list", **each("name", "arguments")),
        listed("add(a=1, s='say \"hi\"\\n<b>', l=[{'k': None}])"),
    ),
    "answer in markers": (
        template(text={"open": "<say>", "close_pattern": r"\n?</say>"}),
        named(JSON).replace("Wait.", "<say>Wait.\n</say>"),
    ),
    "thinking from the start": (
        template(thinking={"open_pattern": r"(?:^|<plan>\s*)", "close": "</plan>"}),
        named(JSON).removeprefix("<plan>"),
    ),
}
UNUSUAL = {
    "lines": (
        template("kv-lines", content_args={"line_sep": ";", "value_parser": LAX_JSON}),
        named('a: 1; s: say "hi"\n<b>; l: [{"k": null}]'),
    ),
    "tags that repeat their key": (
        template(
            "xml-inline", content_args={"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</(?P=key)>"}
        ),
        named('<a>1</a><s>say "hi"\n<b></s><l>[{"k": null}]</l>'),
    ),
    "name at the end": (
        template(open="<run>", close_pattern=r"</run (?P<name>\w+)>"),
        named(JSON).replace(" name=add", "").replace("</run>", "</run add>"),
    ),
}
SHAPES = USUAL | UNUSUAL
