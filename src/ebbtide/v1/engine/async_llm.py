"""vLLM's newer name for `AsyncLLMEngine`."""

from ebbtide.engine.async_llm_engine import AsyncLLMEngine

__all__ = ["AsyncLLM"]

AsyncLLM = AsyncLLMEngine
