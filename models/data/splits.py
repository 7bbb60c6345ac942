"""Detection of training and held-out splits from directory or file names."""

import re
from collections.abc import Iterable

HELD_OUT_SPLIT_NAMES = ("val", "valid", "validation", "dev", "eval", "test", "testing", "t10k")
"""In order of precedence: the first that exists is held out, and the others are unused."""


def find_splits(names: Iterable[str]) -> dict[str, str]:
    """Map each name such as `seg_train` to its held-out counterpart, such as `seg_test`.

    A `train` without a counterpart is not a split, because it may be a class name.
    """
    names_by_lowercase, splits = {name.lower(): name for name in names}, {}
    for lowercase, name in names_by_lowercase.items():
        candidates = (re.sub("train(ing)?(?!.*train)", split, lowercase) for split in HELD_OUT_SPLIT_NAMES)
        if counterpart := next(
            (
                counterpart
                for counterpart in candidates
                if counterpart != lowercase and counterpart in names_by_lowercase
            ),
            None,
        ):
            splits[name] = names_by_lowercase[counterpart]
    return splits


def find_directory_splits(paths: Iterable[str]) -> dict[str, str]:
    """Find splits among the directory names in `paths`, at any depth."""
    return find_splits({directory for path in paths for directory in path.split("/")[:-1]})
