"""The CPU time of one request's decoding step with more threads than cores.

    python benchmarks/oversubscription.py HuggingFaceTB/SmolLM2-135M-Instruct

Each pool takes its turn in each round. The first has a thread for each core.
"""

import argparse
import time
from statistics import median

from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.bench.offline import timed_steps
from ebbtide.platform.system import default_num_threads

STEPS_PER_ROUND = 20


def cpu_seconds(rig, args):
    batch = rig.batch([Chunk(0, args.context, 1)], timed_steps.sampler_of(args))
    start = time.process_time()
    for _ in range(STEPS_PER_ROUND):
        rig.runner.submit(batch)
        rig.runner.collect()
    return (time.process_time() - start) / STEPS_PER_ROUND


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    timed_steps.add_arguments(parser)
    add = parser.add_argument
    add("--threads", type=int, nargs="+", default=[64, 128], help="default: %(default)s")
    add("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()

    model, counts = timed_steps.build(args), [default_num_threads(), *args.threads]
    rigs = [timed_steps.make_rig(model, args, count, 1, 1, args.context + 1) for count in counts]
    rounds = [[cpu_seconds(rig, args) for rig in rigs] for _ in range(args.rounds)]
    for index, count in enumerate(counts):
        seconds = median(each[index] for each in rounds)
        ratio = median(each[index] / each[0] for each in rounds)
        print(f"{count} threads: {1000 * seconds:.1f} ms of CPU a step, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
