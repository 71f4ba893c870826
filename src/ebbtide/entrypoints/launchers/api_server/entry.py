"""`python -m ebbtide.entrypoints.launchers.api_server.entry` is `ebbtide serve`."""

from ebbtide.entrypoints import run_as

if __name__ == "__main__":
    run_as("serve")
