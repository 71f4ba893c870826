"""Runs encoders on the CPU: `lowering` turns ops into the steps of a `plan`, for the `runner`."""
