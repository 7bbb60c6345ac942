"""Bundling and validating user-defined recipes."""

import pytest
import torch
from torch import nn

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.config.settings import Settings
from gradchord.coordinator.domain.records import Job
from gradchord.coordinator.jobs.preparation import validate_job
from gradchord.models.code_bundle import CodeBundle
from gradchord.models.flat_model import CPU
from gradchord.models.recipe import DataInfo, Recipe
from gradchord.models.registry import BUILT_IN_RECIPES
from gradchord.tasks.payloads import Payload
from gradchord.tasks.worker.device_trainer import DeviceTrainer, ModelConfig, UnitStartConfig

RECIPE_SOURCE = """\
from torch import nn
from gradchord import Classifier

class Custom(Classifier):
    def build(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(256, 10))
"""


def write_modules(directory, sources):
    for name, source in sources.items():
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)


def test_bundle_contains_only_imported_modules(tmp_path):
    imported_sources = {
        "main.py": "import config, package.outer\nfrom models import A\n"
        "def get_values():\n import deferred\n return A, config.B, package.outer.C, deferred.D",
        "models.py": "A = 1",
        "config.py": "B = 2",
        "package/outer.py": "from . import inner\nC = inner.C",
        "package/inner.py": "C = 3",
        "deferred.py": "D = 4",
    }
    write_modules(tmp_path, imported_sources | {"passwords.py": "SECRET = 5"})
    bundle = CodeBundle.model_validate_json(CodeBundle.from_entry_file(tmp_path / "main.py").to_bytes())
    assert set(bundle.files) == set(imported_sources)
    write_modules(tmp_path, {"deferred.py": "D = 5"})
    assert bundle.find_edited_files() == ["deferred.py"]
    for path in tmp_path.rglob("*.py"):
        path.unlink()
    assert bundle.load_attribute("get_values")() == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RECIPE_SOURCE.replace("256", "255"), r"(?s)failed on a first batch.*cannot be multiplied"),
        (RECIPE_SOURCE.replace("nn.Flatten", "nn.Flaten"), r"(?s)line 6, in build\n +return nn.Seq.*Flaten"),
        (RECIPE_SOURCE.replace("(self):", "(self)"), r"(?s)not valid Python.*line 5"),
        (RECIPE_SOURCE.replace("Custom", "Cutsom"), "defines no 'Custom'"),
        (RECIPE_SOURCE.replace("(Classifier)", "(nn.Module)"), "subclass of gradchord.Recipe"),
        (RECIPE_SOURCE.replace("10))", "10)).requires_grad_(False)"), "no parameters to train"),
        (
            RECIPE_SOURCE + "    def initialize(self, model):\n        model[1] = nn.Linear(256, 10)",
            "only load weights",
        ),
        (RECIPE_SOURCE.replace("nn.Linear(256,", "nn.LazyLinear("), "1.weight is lazy"),
        (
            RECIPE_SOURCE + "    def evaluate(self, model, batches):\n        return 0.5",
            "should return a dict",
        ),
        (
            RECIPE_SOURCE + "    def sample(self, model, *_):\n        return model[1].weight",
            r"got \(10, 256\)",
        ),
        (RECIPE_SOURCE + "    learning_rate = 0.1", "is called lr"),
        (RECIPE_SOURCE + "    def loss(self, *batch):\n        return 0.5", "a tensor of one number"),
        (
            RECIPE_SOURCE + "    def optimizer(self, model):\n        import torch\n"
            "        return torch.optim.SGD(model.parameters(), 0.1)",
            "build the optimizer with self.lr",
        ),
        ("from models.recipe import Recipe", "No module named .*models.recipe"),
    ],
)
def test_invalid_recipe_fails_validation(tmp_path, source, message):
    write_modules(tmp_path, {"recipe.py": source, "models.py": ""})
    spec = JobSpec.parse({"model": f"{tmp_path}/recipe.py:Custom", "dataset": "synthetic"})
    with pytest.raises(UserError, match=message):
        validate_job(Job("id", spec, "", tmp_path), Settings.model_construct(home=tmp_path))


class SpecialTensorRecipe(Recipe):
    def build(self):
        model = nn.ParameterDict({"sliced": torch.ones(4, 6)[:, :2], "clamped": torch.ones(3)})
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        model.register_buffer("complex", torch.tensor([1j]))
        return model

    def loss(self, model, inputs, targets):
        model["clamped"].data = model["clamped"].data.clamp(max=0.5)
        return model["sliced"].sum() + 2 * model["clamped"].sum()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr)


def test_sliced_and_rebound_parameters_train_and_special_buffers_are_kept(monkeypatch):
    monkeypatch.setitem(BUILT_IN_RECIPES, "special", SpecialTensorRecipe)
    trainer = DeviceTrainer(
        ModelConfig(JobSpec.parse({"model": "special"}), DataInfo((1,), kind="float"), None), CPU
    )
    trainer.begin_unit(UnitStartConfig(0, 1, True), trainer.flat_model.get_buffers())
    for _ in range(2):
        trainer.train_step((torch.zeros(2, 1), torch.zeros(2)), lr=0.125, progress=0)
    assert sorted(trainer.get_weighted_vector(4).tolist()) == [0] * 3 + [0.75] * 8
    assert Payload({}, trainer.get_stats().buffers).is_finite()
    assert trainer.flat_model.model.complex.item() == 1j
