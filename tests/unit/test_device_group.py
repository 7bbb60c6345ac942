"""Several devices in one worker, as CPU processes on Gloo."""

from contextlib import closing

import psutil
import pytest
import torch

from gradchord.config.errors import GradchordError
from gradchord.config.job import JobSpec
from gradchord.models.flat_model import CPU
from gradchord.models.recipe import DataInfo
from gradchord.tasks.worker.device_group import DeviceGroup
from gradchord.tasks.worker.device_trainer import ModelConfig, UnitStartConfig

DATA_INFO = DataInfo((1, 8, 8), ("a", "b"))
GENERATOR = torch.Generator().manual_seed(0)
BATCHES = [
    (torch.randint(256, (4, 1, 8, 8), generator=GENERATOR).byte(), torch.tensor([0, 1, 1, 0]))
    for _ in range(3)
]


def open_device_group(device_count, **distributed):
    job = {
        "model": {"name": "cnn", "width": 4},
        "hyperparameters": {"precision": "fp32"},
        "distributed": distributed,
    }
    return closing(DeviceGroup(ModelConfig(JobSpec.parse(job), DATA_INFO, None), [CPU] * device_count))


def run_unit(device_group, initial_state, *steps):
    config = UnitStartConfig(seed=0, micro_batch_count=1, reset_optimizers=True)
    device_group.begin_unit(config, *initial_state)
    for batches in steps:
        device_group.train_step(batches, lr=0.01, progress=0.2)
    vector, stats = device_group.finish_unit()
    return vector.clone(), stats


def test_two_devices_average_their_steps_and_listen_on_loopback():
    with open_device_group(1) as single, open_device_group(2) as pair:
        flat_model = single.local_trainer.flat_model
        initial_state = flat_model.parameters * 0.9, flat_model.get_buffers()
        first_weights, first_stats = run_unit(single, initial_state, BATCHES[:1], BATCHES[2:])
        second_weights, second_stats = run_unit(single, initial_state, BATCHES[1:2])
        weights, stats = run_unit(pair, initial_state, BATCHES[:2], BATCHES[2:])

        assert torch.allclose(weights, (2 * first_weights + second_weights) / 3, atol=1e-6)
        assert torch.allclose(
            stats.buffers.floats, (2 * first_stats.buffers.floats + second_stats.buffers.floats) / 3
        )
        assert stats.samples == 12
        assert stats.losses["loss"] == pytest.approx(first_stats.losses["loss"] + second_stats.losses["loss"])
        connections = psutil.Process().net_connections()
        assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}
        with pytest.raises(GradchordError, match="out of bounds"):
            run_unit(pair, initial_state, [BATCHES[0], (BATCHES[1][0], torch.tensor([0, 1, 2, 3]))])


def test_nccl_is_rejected_without_gpus():
    with pytest.raises(GradchordError, match="nccl needs CUDA"):
        open_device_group(2, backend="nccl")
