"""Reads a body of OpenAI's or vLLM's, or of a route of our own."""

from ebbtide.server.decoding import Body, Bytes, convert_fields, decode_fields
from ebbtide.server.openai.other_fields import check_other_fields


def decode_request(body: Bytes, shape: type[Body]) -> Body:
    fields = decode_fields(body)
    for name in ("logprobs", "prompt_logprobs"):
        # As a count, false would be 0, which still asks for the chosen token's score.
        if fields.get(name) is False:
            del fields[name]
    if not shape.__struct_config__.forbid_unknown_fields:
        check_other_fields(fields, shape.__struct_fields__)
    return convert_fields(fields, shape)
