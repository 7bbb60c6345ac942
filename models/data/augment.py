"""On-device augmentation of an image batch, with independent randomness for each image."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def crop_randomly(images: Tensor) -> Tensor:
    """Shift each image by up to 1/8 of its shorter side, with reflection padding."""
    count, _, height, width = images.shape
    margin, device = min(height, width) // 8, images.device
    top, left = torch.randint(2 * margin + 1, (2, count, 1, 1), device=device)
    rows = top + torch.arange(height, device=device)[:, None]
    columns = left + torch.arange(width, device=device)
    padded = pad(images, (margin,) * 4, mode="reflect").permute(0, 2, 3, 1)
    return padded[torch.arange(count, device=device)[:, None, None], rows, columns].permute(0, 3, 1, 2)


def flip_randomly(images: Tensor) -> Tensor:
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)
