"""The kernels of Gated DeltaNet, Mamba2 and LFM2's convolution, as `ops/recurrent.py` has them.

A chunk's target may be its source, so a part of a block is written only by the one program that
reads it, or by a later kernel. So `keep_inputs` follows `convolve`, `scan` and `recur`.
"""
