"""The KV cache as the scheduler sees it: blocks, cached prefixes, forks and swap."""
