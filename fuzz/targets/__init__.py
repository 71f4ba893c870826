"""The targets, by the kind of input. `fuzz/target.py` lists them."""
