"""Tensor parallelism: each model is split over ranks, and rank 0 is the engine's process."""
