"""vLLM's newer path of `LLMEngine`."""

from ebbtide.engine.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
