"""Simulated workers that run sequentially in one process, with the real recipes, codecs and aggregation.

It counts samples, not seconds, so two cores can simulate any number of machines.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from benchmarks.evaluator import Evaluator
from benchmarks.workloads import Workload, decode_dataset
from gradchord.config.execution_mode import ExecutionMode
from gradchord.config.job import CodecName, JobSpec
from gradchord.coordinator.iteration.aggregate import MeanAggregator
from gradchord.coordinator.iteration.global_model import GlobalModel
from gradchord.models.devices import choose_precision
from gradchord.models.flat_model import CPU, FlatModel
from gradchord.models.recipe import Tuning
from gradchord.models.training import Trainer
from gradchord.tasks.codecs.feedback import ErrorFeedback
from gradchord.tasks.payloads import Payload

CACHE = Path(__file__).parents[1] / "runs" / "comparison" / "data"


@dataclass(frozen=True)
class SimulationConfig:
    workers: int
    tuning: Tuning
    codec: CodecName = "int4"
    unit_steps: int = 20


class Simulation:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._data = decode_dataset(workload, CACHE)
        self.recipe = self._data.build_recipe(workload)
        self._pixels, self._labels = self._data.read("train")
        self._evaluated_model = FlatModel(self.recipe, seed=0)

    def train(
        self, config: SimulationConfig, sample_count: int, seed: int
    ) -> Iterator[tuple[int, GlobalModel]]:
        """Train on `sample_count` samples. Yield the samples seen and the model after each iteration."""
        job = JobSpec.parse({"hyperparameters": {"seed": seed}, "compression": {"method": config.codec}})
        global_model, flat_model = (
            GlobalModel(ExecutionMode.from_spec(job), FlatModel(self.recipe, seed)),
            FlatModel(self.recipe, seed),
        )
        replica, tuning = global_model.replica, config.tuning
        workers = [
            (Trainer(flat_model, choose_precision(job, CPU)), ErrorFeedback()) for _ in range(config.workers)
        ]
        epochs = [torch.randperm(len(self._labels)) for _ in range(sample_count // len(self._labels) + 1)]
        samples_per_step = config.workers * tuning.batch_size
        order = torch.cat(epochs)[: sample_count // samples_per_step * samples_per_step].view(
            -1, config.workers, tuning.batch_size
        )
        for first_step in range(0, len(order), config.unit_steps):
            steps, aggregator = order[first_step : first_step + config.unit_steps], MeanAggregator(replica)
            for (trainer, feedback), unit in zip(workers, steps.unbind(1), strict=True):
                flat_model.load(replica.parameters, replica.buffers)
                if config.workers > 1 and not self.recipe.keep_optimizer:
                    trainer.optimizers.reset()
                for step, batch in enumerate(unit, first_step):
                    trainer.optimizers.set_lr(tuning.lr * self.recipe.schedule(step / len(order)))
                    trainer.step(self._pixels[batch], self._labels[batch])
                parts = feedback.encode(
                    replica.codecs[config.codec], flat_model.parameters - replica.parameters
                )
                aggregator.add_update(
                    Payload(parts, flat_model.get_buffers()), config.codec, unit.numel(), len(unit)
                )
            samples_seen = (first_step + len(steps)) * samples_per_step
            global_model.apply_update(aggregator, tuning, samples_seen)
            yield samples_seen, global_model

    def measure_quality(self, global_model: GlobalModel) -> float:
        self._evaluated_model.load(*global_model.get_model_weights())
        return self._evaluator.measure_quality(self._evaluated_model.model.state_dict())

    def measure_final_quality(self, config: SimulationConfig, sample_count: int, seed: int) -> float:
        *_, (_, global_model) = self.train(config, sample_count, seed)
        return self.measure_quality(global_model)

    @cached_property
    def _evaluator(self) -> Evaluator:
        with torch.random.fork_rng():
            return Evaluator(self.workload.build_job().model, self._data)
