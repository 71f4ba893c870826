"""The routes that embed, classify, score and rerank, in the shapes that vLLM gives them."""
