"""`python -m ebbtide.entrypoints.openai.run_batch` is `ebbtide run-batch`."""

from ebbtide.entrypoints import run_as

if __name__ == "__main__":
    run_as("run-batch")
