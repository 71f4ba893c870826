"""The kernels of encoders, whose rows are whole sequences packed end to end."""
