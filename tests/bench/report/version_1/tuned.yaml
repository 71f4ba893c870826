# Written by Ebbtide 0.1.0.
# Tuned for goodput with 2 random requests a run, in 3 runs on AMD EPYC.
# Keep the given settings: at 0.00 good requests/s, nothing that was tried did better.
# No request met the bounds: the medians were ttft:11. Loosen them or the load.
version: 1

# Model
model: model  # flag: given on the command line
load-format: dummy  # flag: given on the command line

# Scheduler
max-num-seqs: 4  # flag: given on the command line
max-num-batched-tokens: 64  # flag: given on the command line
num-scheduler-steps: 1  # flag: given on the command line

# CPU
num-threads: 1  # flag: given on the command line
