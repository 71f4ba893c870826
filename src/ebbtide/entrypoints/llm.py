"""The name that scripts import from `vllm.entrypoints.llm`."""

from ebbtide.llm import LLM

__all__ = ["LLM"]
