"""The public API for custom recipes. See docs/recipes.md."""

# Lazy, because every gradchord module imports this package, and most commands need no torch.
lazy from gradchord.config.base import StrictModel as Options
lazy from gradchord.models.classifiers import Classifier
lazy from gradchord.models.recipe import DataInfo, Recipe, Tuning

__all__ = ["Classifier", "DataInfo", "Options", "Recipe", "Tuning"]
