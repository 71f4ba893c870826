# The service's settings. Any flag of `ebbtide serve` may be a key here.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
host: 127.0.0.1
port: 8000
