"""Reads safetensors that come quantised: one file for each `quant_method`, and what they share."""
