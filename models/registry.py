"""Recipe lookup by the job's `model.name`."""

lazy from torchvision import models

from gradchord.config.errors import UserError, suggest_name
from gradchord.config.job import ModelSpec, split_reference
from gradchord.models.classifiers import Cnn, Mlp, TorchvisionClassifier
from gradchord.models.code_bundle import CodeBundle
from gradchord.models.dcgan import Dcgan
from gradchord.models.gpt import Gpt
from gradchord.models.recipe import DataInfo, Recipe

BUILT_IN_RECIPES: dict[str, type[Recipe]] = {"dcgan": Dcgan, "mlp": Mlp, "cnn": Cnn, "gpt": Gpt}


def collect_code(spec: ModelSpec) -> CodeBundle | None:
    """Bundle the user's source files, if `spec` names a custom recipe."""
    if spec.name.lower().endswith(".py"):
        raise UserError(f"model: append the recipe's class name, as in {spec.name}:MyRecipe.")
    reference = split_reference(spec.name)
    return CodeBundle.from_entry_file(reference[0]) if reference else None


def find_recipe(spec: ModelSpec, code: CodeBundle | None = None) -> type[Recipe]:
    """Return the recipe class that `spec` names, after validating its options."""
    if code and (reference := split_reference(spec.name)):
        recipe_class = _load_custom_recipe(reference[1], code)
    else:
        recipe_class = BUILT_IN_RECIPES.get(spec.name) or _create_torchvision_recipe(spec.name)
    recipe_class.Options.parse(spec.model_extra, key_path=["model"])
    return recipe_class


def make_recipe(spec: ModelSpec, data: DataInfo, code: CodeBundle | None = None) -> Recipe:
    recipe_class = find_recipe(spec, code)
    return recipe_class(data, recipe_class.Options.parse(spec.model_extra))


def _load_custom_recipe(name: str, code: CodeBundle) -> type[Recipe]:
    recipe_class = code.load_attribute(name)
    if not (isinstance(recipe_class, type) and issubclass(recipe_class, Recipe)):
        raise UserError(
            f"model: {name} should be a subclass of gradchord.Recipe, whose build() returns the network."
        )
    return recipe_class


def _create_torchvision_recipe(name: str) -> type[Recipe]:
    names = models.list_models(module=models)
    if name not in names:
        raise UserError(f"model: unknown model '{name}'. {suggest_name(name, [*BUILT_IN_RECIPES, *names])}")
    return type(name, (TorchvisionClassifier,), {"name": name})
