"""One step on the device: its inputs, its launches and its sampler."""
