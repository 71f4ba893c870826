"""The measurements of `make test-gpu`. They use dummy weights and no network."""
