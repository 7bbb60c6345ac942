"""A dataset's sample format. Task messages include it, so importing this module does not load torch."""

from dataclasses import dataclass
from typing import Literal

lazy import torch
lazy from torch import Tensor


@dataclass(frozen=True)
class DataInfo:
    shape: tuple[int, ...]
    """The shape of one input. For an image: channels, height and width."""
    classes: tuple[str, ...] = ()
    """Class names in label order; empty for data without labels."""
    kind: Literal["image", "float", "integer"] = "image"
    columns: tuple[str, ...] = ()
    """For a CSV dataset, the column name of each input feature."""

    @property
    def images(self) -> bool:
        return self.kind == "image"

    def to_inputs(self, stored_inputs: Tensor, device: torch.device | None = None) -> Tensor:
        """Convert stored inputs to the form that a recipe receives."""
        return (
            stored_inputs.to(device).float().div_(127.5).sub_(1)
            if self.images
            else stored_inputs.to(device, copy=True)
        )
