"""How following a grammar fails."""


class GrammarError(Exception):
    """A matcher has passed one of its limits, or has come to where no token can follow."""
