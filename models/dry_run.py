"""A dry run of a recipe on one batch, which reports its errors before any work is enqueued."""

import logging
import math
from collections.abc import Iterator
from copy import copy

import numpy as np
import torch

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.models.code_bundle import wrap_user_errors
from gradchord.models.data.collate import collate_samples
from gradchord.models.data.loading import OpenedDataset
from gradchord.models.devices import choose_precision
from gradchord.models.evaluation import evaluate_model, generate_images
from gradchord.models.flat_model import CPU, FlatModel
from gradchord.models.recipe import Batch, Recipe
from gradchord.models.training import Trainer

MAX_BATCH_SIZE = 32
RANDOM_BATCH_SIZE = 64

log = logging.getLogger("gradchord")


def iter_random_batches(dataset: OpenedDataset) -> Iterator[Batch]:
    """Lazily yield batches of training samples in their stored form, in a fixed random order."""
    order = np.random.RandomState(0).permutation(dataset.train_indices)
    for start in range(0, len(order), RANDOM_BATCH_SIZE):
        if samples := dataset.decode_samples(order[start : start + RANDOM_BATCH_SIZE]):
            yield collate_samples(samples, dataset.info)


def validate_recipe(job: JobSpec, recipe: Recipe, dataset: OpenedDataset) -> None:
    batch_size = min(job.hyperparameters.batch_size or recipe.batch_size, MAX_BATCH_SIZE)
    first_batch = next(iter_random_batches(dataset), None)
    if first_batch is None or len(first_batch[0]) < 2:
        return  # the dataset import reports why the samples are unreadable
    stored_inputs, targets = (part[:batch_size] for part in first_batch)
    hint = "" if targets.numel() else " (the data has no labels, so its targets are empty)"
    with wrap_user_errors(f"model: {job.model.name} failed on a first batch{hint}"):
        flat_model = FlatModel(recipe, job.hyperparameters.seed)
        _check_learning_rate(recipe, flat_model)
        trainer, frozen = Trainer(flat_model, choose_precision(job, CPU)), flat_model.pack_frozen()
        trainer.optimizers.set_lr(recipe.tune(1).lr * recipe.schedule(0))
        losses = trainer.step(
            *trainer.select_samples((stored_inputs, targets), job.dataset.sampler, progress=0)
        )
        trainer.optimizers.state_dict()
    if not all(map(math.isfinite, losses.values())):
        raise UserError(f"model: the loss of {job.model.name} on a first batch is NaN or infinite{hint}.")
    flat_model.check_parameters_unchanged()
    if flat_model.pack_frozen() != frozen:
        raise UserError(
            "model: a step changed a frozen parameter, or a buffer that is initially infinite or "
            "complex. These are not synchronized between workers. Keep such state in a buffer of "
            "real, finite numbers."
        )
    metrics = evaluate_model(
        recipe, flat_model.model.eval(), iter([(dataset.info.to_inputs(stored_inputs), targets)])
    )
    if recipe.goal and recipe.goal[1] not in metrics:
        log.warning(
            "evaluate() returned no %s; set the recipe's goal to select a best model.", recipe.goal[1]
        )
    generate_images(recipe, flat_model.model, 2, torch.Generator())


def _check_learning_rate(recipe: Recipe, flat_model: FlatModel) -> None:
    """The job's learning rate is applied relative to `recipe.lr`, so the optimizers must be built from it."""
    if "learning_rate" in (class_attributes := vars(type(recipe))) and "lr" not in class_attributes:
        raise UserError("model: a recipe's learning rate is called lr, not learning_rate.")
    doubled_recipe = copy(recipe)
    doubled_recipe.lr = 2 * recipe.lr
    learning_rates = [
        [
            group["lr"]
            for optimizer in candidate.optimizers(flat_model.model).values()
            for group in optimizer.param_groups
        ]
        for candidate in (recipe, doubled_recipe)
    ]
    if learning_rates[0] == learning_rates[1]:
        raise UserError("model: build the optimizer with self.lr, and set lr = ... on the recipe's class.")
