"""`python -m ebbtide.entrypoints.cli.main` is `ebbtide`."""

from ebbtide.entrypoints import run_as

if __name__ == "__main__":
    run_as()
