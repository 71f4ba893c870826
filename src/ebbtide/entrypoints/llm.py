"""The name that scripts import from `vllm.entrypoints.llm`."""

from ebbtide.llm.offline import LLM

__all__ = ["LLM"]
