"""Distributed jobs, compared with independent training loops in plain PyTorch."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from gradchord.config.job import ModelSpec
from gradchord.models.registry import make_recipe
from tests.support.cluster import tensors_equal

SEED = 3
LR = 1e-3
BATCH_SIZE = 8
UNIT_COUNT = 3
SAMPLES_PER_ITERATION = BATCH_SIZE * UNIT_COUNT
ITERATION_COUNT = 4


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("images"), np.random.RandomState(0)
    for split, image_count in ("train", ITERATION_COUNT * SAMPLES_PER_ITERATION), ("val", 8):
        for index in range(image_count):
            label = index % 2
            path = directory / split / str(label) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.randint(100 + 150 * label, size=(32, 32), dtype=np.uint8)).save(path)
    return directory


def build_exact_job(model, image_directory, unit_count=UNIT_COUNT):
    return {
        "model": model,
        "dataset": str(image_directory),
        "hyperparameters": {
            "batch_size": BATCH_SIZE,
            "lr": LR,
            "epochs": 1,
            "seed": SEED,
            "precision": "fp32",
        },
        "distributed": {
            "strategy": "data_parallel",
            "batches_per_work_unit": 1,
            "num_workunits_per_update": unit_count,
        },
        "compression": {"enabled": False},
    }


class ReferenceTrainer:
    """The recipe's model and optimizers, and the job's samples in the order of its first epoch."""

    def __init__(self, run, model_spec):
        self.inputs, self.labels = run.load_first_epoch(SEED)
        self.recipe = make_recipe(ModelSpec.parse(model_spec), run.load_manifest().info)
        torch.manual_seed(SEED)
        self.model = self.recipe.build()
        self.initial_weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.optimizers = list(self.recipe.optimizers(self.model).values())

    def step_optimizers(self, samples_seen):
        lr = LR * self.recipe.schedule(samples_seen / len(self.inputs))
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] / self.recipe.lr * lr
            optimizer.step()
            optimizer.zero_grad()

    def train_data_parallel(self, accumulate_gradients):
        """Each batch of an iteration starts from the same buffers, and the resulting buffers are averaged."""
        for iteration_start in range(0, len(self.inputs), SAMPLES_PER_ITERATION):
            initial_buffers, buffers_by_batch = [buffer.clone() for buffer in self.model.buffers()], []
            for batch_start in range(iteration_start, iteration_start + SAMPLES_PER_ITERATION, BATCH_SIZE):
                for buffer, initial_value in zip(self.model.buffers(), initial_buffers, strict=True):
                    buffer.copy_(initial_value)
                torch.manual_seed(hash((SEED, batch_start)))
                batch = slice(batch_start, batch_start + BATCH_SIZE)
                accumulate_gradients(self.inputs[batch], self.labels[batch])
                buffers_by_batch.append([buffer.double().clone() for buffer in self.model.buffers()])
            for buffer, *values in zip(self.model.buffers(), *buffers_by_batch, strict=True):
                buffer.copy_(torch.stack(values).mean(0))
            self.step_optimizers(iteration_start)

    def assert_matches(self, weights):
        assert weights.keys() == self.initial_weights.keys()
        for name, expected in self.model.state_dict().items():
            change_norm = (expected - self.initial_weights[name]).double().norm()
            assert change_norm > 0, name
            assert (weights[name] - expected).double().norm() < 1e-3 * change_norm, name


def test_data_parallel_units_equal_one_large_batch(local_cluster, image_directory):
    local_cluster.ensure_workers("cpu", "pi")
    model_spec = {"name": "mlp", "width": 16}
    run = local_cluster.run_job(build_exact_job(model_spec, image_directory))

    reference = ReferenceTrainer(run, model_spec)
    for start in range(0, ITERATION_COUNT * SAMPLES_PER_ITERATION, SAMPLES_PER_ITERATION):
        batch = slice(start, start + SAMPLES_PER_ITERATION)
        cross_entropy(reference.model(reference.inputs[batch]), reference.labels[batch]).backward()
        reference.step_optimizers(start)
    reference.assert_matches(run.load_weights())
    assert run.summary["iterations"] == ITERATION_COUNT


def test_batch_norm_buffers_are_averaged_for_any_worker_count(local_cluster, image_directory):
    local_cluster.ensure_workers("cpu", "pi")
    model_spec = {"name": "cnn", "width": 4}
    job = build_exact_job(model_spec, image_directory)
    run = local_cluster.run_job(job)

    reference = ReferenceTrainer(run, model_spec)
    reference.train_data_parallel(
        lambda inputs, labels: (cross_entropy(reference.model(inputs), labels) / UNIT_COUNT).backward()
    )
    reference.assert_matches(run.load_weights())

    single_worker_run = local_cluster.run_job(job, "--set=resources.queues=pi")
    assert {unit.worker for unit in single_worker_run.get_units()} == {local_cluster.get_worker_name("pi")}
    assert local_cluster.get_worker_name("cpu") in {unit.worker for unit in run.get_units()}
    assert tensors_equal(single_worker_run.load_weights(), run.load_weights())


def test_gan_networks_get_gradients_only_from_own_loss(local_cluster, image_directory):
    local_cluster.ensure_workers("cpu", "pi")
    model_spec = {"name": "dcgan", "width": 4, "latent": 10}
    run = local_cluster.run_job(build_exact_job(model_spec, image_directory))

    reference = ReferenceTrainer(run, model_spec)
    generator, discriminator = reference.model.generator, reference.model.discriminator

    def compute_loss(images, target):
        return binary_cross_entropy_with_logits(
            discriminator(images), torch.full((BATCH_SIZE, 1, 1, 1), target)
        )

    def accumulate_gradients(real_images, _):
        fake_images = generator(torch.randn(BATCH_SIZE, 10, 1, 1))
        fake_images = fake_images + 0.2 * torch.randn_like(fake_images)
        real_images = real_images + 0.2 * torch.randn_like(real_images)
        discriminator_loss = compute_loss(real_images, 1.0) + compute_loss(fake_images.detach(), 0.0)
        (discriminator_loss / UNIT_COUNT).backward()
        discriminator.requires_grad_(False)
        (compute_loss(fake_images, 1.0) / UNIT_COUNT).backward()
        discriminator.requires_grad_(True)

    reference.train_data_parallel(accumulate_gradients)
    reference.assert_matches(run.load_weights())


def test_buffers_bypass_lossy_codec(local_cluster, image_directory):
    local_cluster.ensure_workers("cpu", "pi")
    job = build_exact_job({"name": "cnn", "width": 4}, image_directory, unit_count=12)
    exact_weights = local_cluster.run_job(job).load_weights()
    compressed_weights = local_cluster.run_job(job, "--set=compression.enabled=true").load_weights()

    buffer_names = [name for name in exact_weights if "running" in name or "tracked" in name]
    assert len(buffer_names) == 9
    assert all(torch.equal(exact_weights[name], compressed_weights[name]) for name in buffer_names)
    assert not tensors_equal(exact_weights, compressed_weights)
