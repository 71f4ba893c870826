"""Python imports the native module of this name in place of this file, once it has been built."""

raise ImportError(f"{__name__} is not built for this Python. Run `make`, or `pip install .`.")
