"""What scripts import from `vllm.utils`. Ebbtide itself uses none of it."""

import secrets

from ebbtide.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    """For a request's id: 16 hexadecimal digits, as vLLM gives."""
    return secrets.token_hex(8)
