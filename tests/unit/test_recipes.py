import pytest
import torch

from gradchord.config.errors import UserError
from gradchord.config.job import ModelSpec
from gradchord.models.flat_model import FlatModel
from gradchord.models.frechet import compute_frechet_distance
from gradchord.models.recipe import DataInfo
from gradchord.models.registry import make_recipe
from gradchord.models.training import Trainer


def create_flat_model(model, shape):
    return FlatModel(make_recipe(ModelSpec.parse(model), DataInfo(shape, ("a", "b"))), seed=0)


def create_batch(shape):
    return torch.randint(256, (4, *shape), dtype=torch.uint8), torch.tensor([0, 1, 0, 1])


def test_default_dcgan_parameter_count():
    assert len(create_flat_model({"name": "dcgan"}, (3, 64, 64)).parameters) == 6_342_272


@pytest.mark.parametrize("shape", [(1, 32, 32), (3, 64, 64), (3, 128, 128)])
def test_dcgan_trains_and_samples_at_each_size(shape):
    flat_model = create_flat_model({"name": "dcgan", "width": 4}, shape)
    initial_parameters = flat_model.parameters.clone()
    Trainer(flat_model, "fp32").step(*create_batch(shape))
    assert (flat_model.parameters != initial_parameters).float().mean() > 0.9
    assert flat_model.recipe.sample(flat_model.model, 2, torch.Generator()).shape == (2, *shape)


@pytest.mark.parametrize(
    ("name", "precision"), [("mlp", "bf16"), ("mlp", "fp16"), ("cnn", "fp32"), ("resnet18", "fp32")]
)
def test_classifier_overfits_one_batch(name, precision):
    trainer = Trainer(create_flat_model({"name": name}, (1, 16, 16)), precision)
    batch = create_batch((1, 16, 16))
    losses = [float(trainer.step(*batch)["loss"]) for _ in range(6)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_restored_optimizer_state_is_bitwise_identical(name):
    original, restored = (Trainer(create_flat_model({"name": name}, (3, 16, 16)), "fp32") for _ in range(2))
    original.step(*create_batch((3, 16, 16)))
    restored.flat_model.load(original.flat_model.parameters, original.flat_model.get_buffers())
    restored.optimizers.load_state_dict(original.optimizers.state_dict())
    next_batch = create_batch((3, 16, 16))
    for trainer in original, restored:
        torch.manual_seed(0)
        trainer.step(*next_batch)
    assert torch.equal(original.flat_model.parameters, restored.flat_model.parameters)


def test_micro_batches_give_the_same_step():
    full_trainer, micro_trainer = (
        Trainer(create_flat_model({"name": "mlp"}, (1, 8, 8)), "fp32") for _ in range(2)
    )
    micro_trainer.set_micro_batch_count(2)
    batch = create_batch((1, 8, 8))
    expected_loss = float(full_trainer.step(*batch)["loss"])
    assert float(micro_trainer.step(*batch)["loss"]) == pytest.approx(expected_loss)
    for expected, actual in zip(
        full_trainer.flat_model.model.parameters(), micro_trainer.flat_model.model.parameters(), strict=True
    ):
        assert torch.allclose(expected.grad, actual.grad, atol=1e-6)
        assert torch.allclose(expected, actual, atol=1e-4)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1e3), (2000, 1), (0, 1e-9), (0, 1e12)])
def test_mlp_normalizes_tabular_offset_and_scale(offset, scale):
    rows = torch.randn(100, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1, 0])
    expected = (rows - rows.mean(0)) / rows.std(0, correction=0).clamp(min=1e-9)
    recipe = make_recipe(ModelSpec(name="mlp"), DataInfo((3,), ("a", "b"), "float"))
    model, scaled_rows = recipe.build(), rows * scale + offset
    recipe.calibrate(model, ((batch, None) for batch in scaled_rows.split(64)))
    assert torch.allclose(model[:2](scaled_rows), expected, atol=1e-3)


def test_parameter_in_two_optimizers_is_rejected():
    flat_model = create_flat_model({"name": "mlp"}, (1, 8, 8))
    flat_model.recipe.optimizers = lambda model: {name: flat_model.recipe.optimizer(model) for name in "ab"}
    with pytest.raises(UserError, match="in two optimizers"):
        Trainer(flat_model, "fp32")


def test_frechet_distance_of_a_shift_is_its_squared_norm():
    features = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    assert compute_frechet_distance(features, features + 3) == pytest.approx(4 * 9)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "resnet81"}, "Did you mean"),
        ({"name": "cnn", "widht": 2}, "'width'"),
        ({"name": "densenet121"}, "does not support images of 16 pixels"),
    ],
)
def test_invalid_model_or_option_is_rejected(model, message):
    with pytest.raises(UserError, match=message):
        flat_model = create_flat_model(model, (1, 16, 16))
        flat_model.recipe.initialize(flat_model.model)
