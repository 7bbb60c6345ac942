"""The samples that each worker needs to reach a fixed quality: `python -m benchmarks.scaling`.

Multiple workers use the recipe's defaults. The single-worker baseline trains the same recipe without
compression, at the best batch size and learning rate of a grid search on a separate seed.
"""

import math
from argparse import ArgumentParser
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median

import torch

from benchmarks.simulation import Simulation, SimulationConfig
from benchmarks.workloads import FASHION_MNIST, Workload

TARGETS = {"cnn": 0.895, "dcgan": 15.0}
UNIT_STEPS = {"cnn": 10, "dcgan": 5}
GRID = [(16, 0.5), (16, 1), (32, 1), (32, 2), (64, 1), (64, 2)]
"""Batch sizes, and multiples of the recipe's learning rate."""
TUNING_SEED = 100
INITIAL_SAMPLES = 30_000
MAX_SAMPLES = 200_000


def measure_samples_per_worker(
    simulation: Simulation, config: SimulationConfig, seed: int, max_samples: float = MAX_SAMPLES
) -> float:
    """Interpolate between the two measurements on either side of the target."""
    workload, required_samples = simulation.workload, math.inf
    assert workload.target
    curve = (_iter_final_qualities if workload.is_classifier else _iter_intermediate_qualities)(
        simulation, config, seed, max_samples
    )
    for (samples, quality), (next_samples, next_quality) in pairwise(curve):
        if workload.meets_target(quality) != workload.meets_target(next_quality):
            fraction = (workload.target - quality) / (next_quality - quality)
            required_samples = samples * (next_samples / samples) ** fraction / config.workers
            break
    print(f"  {config}, seed {seed}: {required_samples:,.0f}", flush=True)
    return required_samples


def _iter_final_qualities(
    simulation: Simulation, config: SimulationConfig, seed: int, max_samples: float
) -> Iterator[tuple[float, float]]:
    """The learning rate decays over a job, so each point requires a complete job of that length."""
    samples = min(max_samples, INITIAL_SAMPLES * config.workers**0.2)
    while samples <= max_samples:
        quality = simulation.measure_final_quality(config, round(samples), seed)
        yield samples, quality
        samples *= 1 / 1.3 if simulation.workload.meets_target(quality) else 1.3


def _iter_intermediate_qualities(
    simulation: Simulation, config: SimulationConfig, seed: int, max_samples: float
) -> Iterator[tuple[float, float]]:
    next_evaluation = INITIAL_SAMPLES / 4
    for samples_seen, global_model in simulation.train(config, round(max_samples), seed):
        if samples_seen >= next_evaluation:
            next_evaluation = samples_seen * 1.15
            yield samples_seen, simulation.measure_quality(global_model)


def tune_single_worker(simulation: Simulation) -> SimulationConfig:
    default, best_samples = simulation.recipe.tune(1), math.inf
    best = SimulationConfig(1, default, "none")
    for batch_size, factor in sorted(GRID, key=lambda point: point != (default.batch_size, 1)):
        config = replace(best, tuning=replace(default, batch_size=batch_size, lr=default.lr * factor))
        if (
            required_samples := measure_samples_per_worker(
                simulation, config, TUNING_SEED, min(best_samples, MAX_SAMPLES)
            )
        ) < best_samples:
            best, best_samples = config, required_samples
    return best


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 16])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=16, help="half the recipes' default, to save time")
    parser.add_argument("--batch-size", type=int, help="overrides the recipe's for multiple workers")
    parser.add_argument("--data", default=str(FASHION_MNIST), help="default: %(default)s")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        model = {"name": name, "width": options.width}
        simulation = Simulation(Workload(name, model, {"source": options.data}, 1, TARGETS[name]))
        print(f"{name}: samples per worker to reach {TARGETS[name]}", flush=True)
        configs = []
        for worker_count in options.workers:
            tuning = simulation.recipe.tune(worker_count)
            tuning = replace(tuning, batch_size=options.batch_size or tuning.batch_size)
            configs.append(SimulationConfig(worker_count, tuning, "int4", UNIT_STEPS[name]))
        single_worker_samples = math.nan
        for config in (tune_single_worker(simulation), *configs):
            required_samples = median(
                measure_samples_per_worker(simulation, config, seed) for seed in range(options.seeds)
            )
            single_worker_samples = required_samples if config.workers == 1 else single_worker_samples
            print(
                f"{name} on {config.workers}: median {required_samples:,.0f}, "
                f"{single_worker_samples / required_samples:.1f}x sooner",
                flush=True,
            )


if __name__ == "__main__":
    main()
