"""One file a family: its config keys, its tensor names, and a spec for each of its layers."""
