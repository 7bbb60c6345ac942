"""Detecting a regression or a lack of progress in the last evaluation, for any recipe with a `goal`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gradchord.models.recipe import Batch

MIN_ACCURACY_DROP = 0.03
MAX_CHANCE_MARGIN = 0.1
"""Caps the margin, so that a tiny held-out set does not make a good accuracy count as chance level."""
MIN_RELATIVE_GAIN = 0.01
MIN_RELATIVE_DROP = 0.05


@dataclass
class Baseline:
    """Reference values for the goal metric. Accuracy has a known chance level and variance."""

    metric: str
    maximize: bool
    class_count: int = 0
    untrained_value: float | None = None
    sample_count: int = 0
    label_counts: Counter[int] = field(default_factory=Counter)

    @property
    def is_accuracy(self) -> bool:
        return self.metric == "accuracy" and self.maximize and self.class_count > 1

    def count_samples(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass an evaluation's batches through, and record their size and labels."""
        self.sample_count, self.label_counts = 0, Counter()
        for inputs, targets in batches:
            self.sample_count += len(inputs)
            if self.is_accuracy:
                self.label_counts.update(targets.flatten().tolist())
            yield inputs, targets

    def compute_gain(self, value: float, reference: float) -> float:
        """Positive if `value` is better than `reference`."""
        return value - reference if self.maximize else reference - value

    def describe_no_progress(self, value: float) -> str | None:
        """A warning if `value` shows that the model has learned nothing."""
        if self.is_accuracy and self.label_counts:
            uniform_accuracy = 1 / self.class_count
            majority_accuracy = max(self.label_counts.values()) / self.label_counts.total()
            margin = min(2 * math.sqrt(self._compute_variance(uniform_accuracy)), MAX_CHANCE_MARGIN)
            # With a single class, as in a tiny held-out set, no model can exceed the majority rate.
            if majority_accuracy < 1 and _to_fraction(value) <= max(
                majority_accuracy, uniform_accuracy + margin
            ):
                return (
                    f"The model is at chance level: its accuracy is {value:.4g}, "
                    f"and always predicting the most common class gives {majority_accuracy:.4g}."
                )
        elif (untrained := self.untrained_value) is not None and (
            self.compute_gain(value, untrained) <= MIN_RELATIVE_GAIN * abs(untrained)
        ):
            return (
                f"The model is no better than an untrained one: its {self.metric} is {value:.4g}, "
                f"against {untrained:.4g}."
            )
        return None

    def is_clearly_worse(self, value: float, best: float) -> bool:
        """Whether the drop from `best` to `value` exceeds the noise of an evaluation."""
        if self.is_accuracy:
            value, best = _to_fraction(value), _to_fraction(best)
            standard_error = math.sqrt(self._compute_variance(value) + self._compute_variance(best))
            return best - value > max(3 * standard_error, MIN_ACCURACY_DROP)
        drop = self.compute_gain(best, value)
        # The variance is unknown, so assume that samples deviate by about their mean.
        noise = abs(best) * max(2 / math.sqrt(self.sample_count or math.inf), MIN_RELATIVE_DROP)
        gain = abs(best) if self.untrained_value is None else self.compute_gain(best, self.untrained_value)
        # A quarter of the gain is lost; or the value rose by half, as a loss can span orders of magnitude.
        return drop > noise and (drop > gain / 4 or drop > max(abs(best) / 2, gain / 50))

    def _compute_variance(self, accuracy: float) -> float:
        return max(0, accuracy * (1 - accuracy)) / (self.sample_count or math.inf)


def _to_fraction(accuracy: float) -> float:
    """A recipe may report a percentage."""
    return accuracy / 100 if accuracy > 1 else accuracy
