import argparse

import torch

from benchmarks import targets
from benchmarks.data import allow_peers_on_gpu
from benchmarks.report import environment, print_table
from benchmarks.targets import batch, catalogue, core, resources, startup, training
from benchmarks.targets.rows import HEADER, Run

SECTIONS = {
    "small": core.small,
    "large": core.large,
    "portable": core.portable,
    "startup": startup.startup,
    "streaming": training.streaming,
    "gradients": training.gradients,
    "metrics": catalogue.metrics,
    "together": catalogue.together,
    "models": batch.models,
    "groups": batch.groups,
    "bootstrap": batch.bootstrap,
    "dask": batch.dask,
    "memory": resources.memory,
    "scaling": resources.scaling,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.targets", description=targets.__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; the times mean nothing")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU that torch can use")
        allow_peers_on_gpu()
    run = Run(arguments.device, arguments.quick)
    print(environment(), end="\n\n")
    for name in arguments.only:
        section = SECTIONS[name]
        print(f"## {name}\n\n{section.__doc__}\n")
        print_table(catalogue.header(run) if name == "metrics" else HEADER, section(run))


if __name__ == "__main__":
    main()
