"""`python -m ebbtide.entrypoints.openai.api_server` is `ebbtide serve`."""

from ebbtide.entrypoints import run_as

if __name__ == "__main__":
    run_as("serve")
