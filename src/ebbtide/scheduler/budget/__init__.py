"""How much each step computes, and for whom: by tokens, or by measured time."""
