"""Each codec's size, speed and effect on quality: `python -m benchmarks.codecs`."""

import timeit
from argparse import ArgumentParser
from functools import partial
from statistics import median
from typing import get_args

import torch

from benchmarks.simulation import Simulation, SimulationConfig
from benchmarks.workloads import FASHION_MNIST, Workload
from gradchord.config.job import CodecName, ModelSpec
from gradchord.models.flat_model import FlatModel
from gradchord.models.recipe import DataInfo
from gradchord.models.registry import make_recipe
from gradchord.tasks.codecs import make_codecs
from gradchord.tasks.payloads import get_packed_size

WORKER_COUNT = 4
UNIT_STEPS = 10
SAMPLE_COUNT = 30_000


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", choices=get_args(CodecName), default=get_args(CodecName))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--data", default=str(FASHION_MNIST), help="default: %(default)s")
    options = parser.parse_args()
    torch.set_num_threads(1)
    standard_model = FlatModel(make_recipe(ModelSpec(), DataInfo((3, 64, 64))), seed=0)
    vector, codecs = standard_model.parameters, make_codecs(standard_model.shapes)
    simulations = [
        Simulation(Workload(name, {"name": name, "width": 16}, {"source": options.data}, 1))
        for name in ("cnn", "dcgan")
    ]
    print("| Codec | Bytes | Smaller | Encode | Decode | cnn accuracy | dcgan distance |")
    for name in options.codecs:
        codec, size = codecs[name], get_packed_size(codecs[name], standard_model.get_buffers())
        encode = partial(codec.encode, vector, unbiased=True)
        decode = partial(codec.decode_into, encode(), torch.zeros_like(vector))
        cells = [name, f"{size:,}", f"{vector.nbytes / size:.1f}x"]
        cells += (f"{1000 * min(timeit.repeat(call, number=1)):.0f} ms" for call in (encode, decode))
        for simulation in simulations:
            config = SimulationConfig(WORKER_COUNT, simulation.recipe.tune(WORKER_COUNT), name, UNIT_STEPS)
            qualities = [
                simulation.measure_final_quality(config, SAMPLE_COUNT, seed) for seed in range(options.seeds)
            ]
            cells.append(f"{median(qualities):.3g}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
