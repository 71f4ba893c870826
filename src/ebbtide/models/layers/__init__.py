"""The parts that families share. Each spec takes its own tensors, and describes its ops."""
