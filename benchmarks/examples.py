"""Each example on two workers, compared with plain PyTorch: `python -m benchmarks.examples`.

Both use the same samples and epochs. Plain PyTorch uses the best learning rate of a grid search on a
separate seed. gradchord uses its defaults.
"""

import math
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev

import torch

from gradchord.config.job import JobSpec
from gradchord.config.loading import load_job
from gradchord.models.data.collate import collate_samples
from gradchord.models.data.loading import open_dataset
from gradchord.models.devices import choose_precision
from gradchord.models.flat_model import CPU
from gradchord.models.registry import collect_code, find_recipe, make_recipe
from tests.support.cluster import open_temporary_cluster

EXAMPLES = Path(__file__).parents[1] / "examples"
LR_FACTORS = (0.25, 0.5, 1, 2)
TUNING_SEED = 100


def train_baseline(job: JobSpec, factor: float, seed: int) -> tuple[str, str, float]:
    """Train in plain PyTorch. Return the direction, name and final value of the recipe's goal metric."""
    torch.set_num_threads(1)
    code = collect_code(job.model)
    dataset = open_dataset(job, find_recipe(job.model, code), EXAMPLES)
    recipe, sample_count = make_recipe(job.model, dataset.info, code), len(dataset.train_indices)
    (inputs, targets), held_out = (
        collate_samples(dataset.decode_samples(split_data), dataset.info)
        for split_data in (dataset.train_indices, dataset.held_out_indices)
    )
    torch.manual_seed(seed)
    with torch.no_grad():
        recipe.initialize(model := recipe.build().train())
    optimizer, epochs = recipe.optimizer(model), range(job.hyperparameters.epochs)
    batches = torch.cat([torch.randperm(sample_count) for _ in epochs]).split(recipe.batch_size)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = factor * recipe.lr * recipe.schedule(step / len(batches))
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=choose_precision(job, CPU) == "bf16"):
            loss = recipe.loss(model, dataset.info.to_inputs(inputs[batch]), targets[batch])
        loss.backward()
        if recipe.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm)
        optimizer.step()
    pairs = zip(*(split_data.split(recipe.batch_size) for split_data in held_out), strict=True)
    with torch.no_grad():
        metrics = recipe.evaluate(model.eval(), [(dataset.info.to_inputs(x), y) for x, y in pairs])
    assert recipe.goal
    return *recipe.goal, metrics[recipe.goal[1]]


def format_spread(values: list[float]) -> str:
    return f"{mean(values):.4g} ± {stdev(values):.2g}"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["vae", "fine_tune", "language_model"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE")
    options = parser.parse_args()
    seeds = range(options.seeds)
    with (
        open_temporary_cluster() as local_cluster,
        ProcessPoolExecutor(mp_context=get_context("spawn")) as pool,
    ):
        for key in "ab":
            local_cluster.add_worker(key, GRADCHORD_ALLOW_CODE="1")
            local_cluster.wait_for_worker(key)
        for name in options.names:
            job = load_job(str(EXAMPLES / f"{name}.yaml"), options.set)
            trials = {factor: pool.submit(train_baseline, job, factor, TUNING_SEED) for factor in LR_FACTORS}
            direction, goal, _ = trials[1].result()
            finite_values = {
                f: value for f, trial in trials.items() if math.isfinite(value := trial.result()[2])
            }
            best_factor = (min if direction == "min" else max)(finite_values, key=finite_values.__getitem__)
            baseline_values = [
                trial.result()[2]
                for trial in [pool.submit(train_baseline, job, best_factor, seed) for seed in seeds]
            ]
            print(
                f"{name}, {goal}: plain {format_spread(baseline_values)} at {best_factor} "
                f"times the rate ({finite_values})",
                flush=True,
            )
            runs = [
                local_cluster.start(job.model_dump(mode="json"), f"--set=hyperparameters.seed={seed}").wait(
                    timeout=900
                )
                for seed in seeds
            ]
            print(
                f"  two workers: {format_spread([run.summary['metrics'][goal] for run in runs])}", flush=True
            )


if __name__ == "__main__":
    main()
