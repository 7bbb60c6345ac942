"""User-defined recipes, from their source files to an exported model."""

import json
import shutil
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from gradchord.models.code_bundle import CodeBundle
from gradchord.models.recipe import DataInfo
from tests.acceptance.job_specs import SYNTHETIC_SAMPLE_COUNT
from tests.support.processes import ROOT

NETWORK_SOURCE = """
import torch
from torch import nn

class CustomNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(256, 16).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(16, 16) for _ in range(3))
        self.second.weight = self.first.weight
        self.register_buffer("call_count", torch.tensor(0))

    def forward(self, images):
        if self.training:
            self.call_count += 1
        return self.second(self.first(self.frozen(images.flatten(1))).relu())[:, :10]
"""
# `models` is the user's module, and must not resolve to gradchord's package of that name.
RECIPE_SOURCE = """
import torch
from gradchord import Classifier
from models import CustomNetwork

class CustomRecipe(Classifier):
    lr, max_grad_norm = 0.1, 0.05

    def build(self):
        return CustomNetwork()

    def initialize(self, model):
        model.frozen.weight.mul_(3)
        model.first.bias.data.fill_(0.5)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr, momentum=0.9, weight_decay=0.1)

    def schedule(self, progress):
        return 1 - progress
"""
FAILING_EVALUATE_SOURCE = """
    def evaluate(self, model, batches):
        [only_batch] = batches
        return {}
"""


@pytest.fixture
def recipe_path(tmp_path):
    (tmp_path / "models.py").write_text(NETWORK_SOURCE)
    (tmp_path / "recipe.py").write_text(RECIPE_SOURCE)
    return tmp_path / "recipe.py"


def start_workers_allowing_code(local_cluster, *keys):
    local_cluster.ensure_workers()
    for key in keys:
        local_cluster.add_worker(key, GRADCHORD_ALLOW_CODE="1")
    for key in keys:
        local_cluster.wait_for_worker(key)


def test_frozen_tied_and_unused_parameters_match_pytorch(local_cluster, recipe_path):
    start_workers_allowing_code(local_cluster, "a", "b")
    restricted_worker = local_cluster.add_worker("restricted")
    local_cluster.wait_for_worker("restricted")
    job = {
        "model": f"{recipe_path}:CustomRecipe",
        "dataset": "synthetic",
        "hyperparameters": {"batch_size": 512, "epochs": 1},
        "distributed": {
            "strategy": "data_parallel",
            "batches_per_work_unit": 1,
            "num_workunits_per_update": 2,
        },
        "compression": {"enabled": False},
    }
    run = local_cluster.run_job(job)
    assert "GRADCHORD_ALLOW_CODE=1" in restricted_worker.output
    assert {unit.worker for unit in run.get_units()} == {local_cluster.get_worker_name(key) for key in "ab"}

    recipe_class = CodeBundle.from_entry_file(recipe_path).load_attribute("CustomRecipe")
    recipe = recipe_class(DataInfo((1, 16, 16), tuple("0123456789")), None)
    torch.manual_seed(0)
    recipe.initialize(model := recipe.build())
    optimizer = recipe.optimizer(model)
    inputs, labels = run.load_first_epoch(seed=0)
    for start in range(0, SYNTHETIC_SAMPLE_COUNT, 1024):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - start / SYNTHETIC_SAMPLE_COUNT)
        optimizer.zero_grad()
        recipe.loss(model, inputs[start : start + 1024], labels[start : start + 1024]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    torch.testing.assert_close(run.load_weights(), dict(model.state_dict()))

    update_size, frozen_size = run.get_units()[0].result["update"]["size"], model.frozen.weight.nbytes
    assert update_size < frozen_size / 4
    assert sum(unit.result["bytes_down"] > frozen_size for unit in run.get_units()) <= 2


def test_export_runs_standalone_and_initializes_another_job(local_cluster, launch, tmp_path):
    start_workers_allowing_code(local_cluster, "a", "b")
    shutil.copy(ROOT / "examples" / "vae.py", tmp_path)
    job = {"name": "<b>*vae*</b>", "model": f"{tmp_path}/vae.py:Vae", "hyperparameters": {"epochs": 3}}
    run = local_cluster.run_job(job, "--sample-interval=2")
    assert run.summary["metrics"]["held_out_loss"] < 100

    assert "--recipe" in launch("coordinator", "export", run.results).wait(2).output
    launch("coordinator", "export", run.results, "--recipe=vae.py").wait()
    export_directory = tmp_path / "exported"
    model_card = (export_directory / "README.md").read_text()
    assert r"# \<b\>\*vae\*\<\/b\>" in model_card
    usage_code = model_card.partition("```python")[2].partition("```")[0]
    check_code = "import sys; assert outputs.shape == (4, 1, 28, 28) and 'gradchord' not in sys.modules"
    launch(sys.executable, "-c", f"import os; os.chdir('exported'){usage_code}{check_code}").wait()
    assert json.loads((export_directory / "config.json").read_text())["classes"][1] == "trouser"
    with Image.open(export_directory / "samples.gif") as animation:
        assert animation.n_frames == len(list((run.results / "samples").iterdir())) > 2
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in export_directory.glob("*.*"))

    initialized_run = local_cluster.run_job(
        job | {"init_from": str(export_directory)}, "--epochs=1", "--set=hyperparameters.lr=1e-9"
    )
    torch.testing.assert_close(
        initialized_run.load_weights(), load_file(export_directory / "model.safetensors")
    )


@pytest.mark.parametrize("sampler", ["stratified", "hard_examples", "easy_to_hard"])
def test_sampler_uses_each_sample_once_per_epoch(local_cluster, sampler):
    local_cluster.ensure_workers("cpu", "pi")
    job = {"model": "mlp", "dataset": {"source": "synthetic", "sampler": sampler}}
    run = local_cluster.run_job(job, "--epochs=3")
    assert run.get_committed_positions() == list(range(3 * SYNTHETIC_SAMPLE_COUNT))
    assert run.summary["metrics"]["accuracy"] > 0.85


def test_pretrained_examples_converge(local_cluster, tmp_path):
    start_workers_allowing_code(local_cluster, "a", "b")
    resnet_job = {"model": f"{ROOT}/examples/fine_tune.py:FineTune", "dataset": {"image_size": 32}}
    assert local_cluster.run_job(resnet_job, "--epochs=1").summary["metrics"]["accuracy"] > 0.55

    text_path = tmp_path / "corpus.txt"
    text_path.write_text("A chord waits for each of its units, and then it calls back. " * 40)
    model_spec = {"name": f"{ROOT}/examples/language_model.py:LanguageModel", "tokens": 16}
    run = local_cluster.run_job({"model": model_spec, "dataset": str(text_path)}, "--epochs=2")
    assert run.summary["metrics"]["held_out_loss"] < 3


def test_model_is_saved_when_evaluate_raises(local_cluster, recipe_path):
    start_workers_allowing_code(local_cluster, "a")
    recipe_path.write_text(RECIPE_SOURCE + FAILING_EVALUATE_SOURCE)
    run = local_cluster.start({"model": f"{recipe_path}:CustomRecipe", "dataset": "synthetic"}, "--epochs=1")
    run.wait_for_output("Completed")
    assert run.output.count("[only_batch] = batches") == 1
    assert "first.weight" in run.load_weights()
