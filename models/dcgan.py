"""A deep convolutional GAN (Radford, Metz and Chintala, 2015) for images of 32, 64 or 128 pixels."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer

from gradchord.config.base import StrictModel
from gradchord.config.errors import UserError
from gradchord.models.frechet import compute_frechet_distance, extract_random_features
from gradchord.models.muon import Muon
from gradchord.models.recipe import Batch, DataInfo, Recipe, Tuning, to_channels_last

IMAGE_SIZES = (32, 64, 128)
EVALUATION_IMAGE_COUNT = 1024
COLLAPSE_VARIANCE_RATIO = 0.2
"""As a fraction of the real images' variance."""
COLLAPSE_DISTANCE_RATIO = 5
"""As a multiple of the best Fréchet distance so far."""
DISCRIMINATOR_LR_RATIO = 0.4
"""Relative to the generator's. A lower rate reduces oscillation, and drift between workers."""
INSTANCE_NOISE_STD = 0.2
"""Added to the discriminator's inputs. Without it, the discriminator dominates and image quality drops."""


class Gan(nn.Module):
    def __init__(self, channels: int, image_size: int, width: int, latent_size: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(int(math.log2(image_size)) - 2)]
        generator_layers: list[nn.Module] = [
            nn.ConvTranspose2d(latent_size, widths[-1], 4, bias=False),
            nn.BatchNorm2d(widths[-1]),
            nn.ReLU(inplace=True),
        ]
        for wide, narrow in pairwise(reversed(widths)):
            generator_layers += [
                nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False),
                nn.BatchNorm2d(narrow),
                nn.ReLU(inplace=True),
            ]
        self.generator = nn.Sequential(
            *generator_layers, nn.ConvTranspose2d(width, channels, 4, 2, 1, bias=False), nn.Tanh()
        )

        discriminator_layers: list[nn.Module] = [
            nn.Conv2d(channels, width, 4, 2, 1, bias=False),
            nn.LeakyReLU(0.2, True),
        ]
        for narrow, wide in pairwise(widths):
            discriminator_layers += [
                nn.Conv2d(narrow, wide, 4, 2, 1, bias=False),
                nn.BatchNorm2d(wide),
                nn.LeakyReLU(0.2, True),
            ]
        self.discriminator = nn.Sequential(*discriminator_layers, nn.Conv2d(widths[-1], 1, 4, bias=False))

        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(layer.weight, std=0.02)


class Dcgan(Recipe):
    class Options(StrictModel):
        width: int | None = Field(None, ge=1, le=512)
        latent: int = Field(100, ge=1, le=4096)

    batch_size = 32
    lr = 4e-3
    holds_out = False
    averaging = 0.15
    keep_optimizer = False
    drift_steps = 22
    goal = ("min", "frechet_distance")

    def __init__(self, data: DataInfo, options: Options) -> None:
        super().__init__(data, options)
        self.require_images()
        self.lr *= 32 / data.shape[1]  # larger images use wider layers, whose outputs change more per step

    @classmethod
    def image_size(cls, native: int) -> int:
        return 32 if native <= 32 else 64

    def build(self) -> nn.Module:
        channels, size, _ = self.data.shape
        if size not in IMAGE_SIZES:
            raise UserError(
                f"dataset.image_size: dcgan generates images of 32, 64 or 128 pixels, not {size}."
            )
        return to_channels_last(Gan(channels, size, self.options.width or min(size, 64), self.options.latent))

    def losses(self, model: Gan, inputs: Tensor, targets: Tensor) -> Iterator[tuple[str, Tensor]]:
        fakes = model.generator(torch.randn(len(inputs), self.options.latent, 1, 1, device=inputs.device))
        fakes, inputs = (images + INSTANCE_NOISE_STD * torch.randn_like(images) for images in (fakes, inputs))
        real_logits, fake_logits = (
            model.discriminator(inputs).float(),
            model.discriminator(fakes.detach()).float(),
        )
        yield "discriminator_loss", softplus(-real_logits).mean() + softplus(fake_logits).mean()
        yield "generator_loss", softplus(-model.discriminator(fakes).float()).mean()

    def optimizers(self, model: Gan) -> dict[str, Optimizer]:
        return {
            "generator_loss": Muon(model.generator.parameters(), self.lr, (0.0, 0.9)),
            "discriminator_loss": Muon(
                model.discriminator.parameters(), self.lr * DISCRIMINATOR_LR_RATIO, (0.0, 0.9)
            ),
        }

    def schedule(self, progress: float) -> float:
        return min(1.0, 0.05 + (1 - progress) * 1.2)

    def tune(self, workers: float) -> Tuning:
        return Tuning(self.batch_size // (1 if workers < 8 else 2), self.lr * min(workers, 4) ** 0.3)

    def evaluate(self, model: Gan, batches: Iterable[Batch]) -> dict[str, float]:
        generator = torch.Generator().manual_seed(0)
        real_batches, fake_batches = [], []
        for inputs, _ in batches:
            real_batches.append(extract_random_features(inputs))
            fake_batches.append(extract_random_features(self.sample(model, len(inputs), generator)))
            if sum(map(len, real_batches)) >= EVALUATION_IMAGE_COUNT:
                break
        real_features, fake_features = torch.cat(real_batches), torch.cat(fake_batches)
        variety = float(fake_features.var(0).sum() / real_features.var(0).sum())
        return {
            "frechet_distance": compute_frechet_distance(real_features, fake_features),
            "variety": variety,
        }

    def trouble(self, metrics: dict[str, float], best_metrics: dict[str, float]) -> str | None:
        if metrics.get("variety", 0) < min(COLLAPSE_VARIANCE_RATIO, best_metrics.get("variety", 0) / 3):
            return "The GAN has collapsed: its images all look alike."
        if (
            metrics.get("frechet_distance", math.inf)
            > COLLAPSE_DISTANCE_RATIO * best_metrics["frechet_distance"]
        ):
            return "The GAN has collapsed: its images have become far worse."
        return None

    def sample(self, model: Gan, count: int, generator: torch.Generator) -> Tensor:
        images: Tensor = model.generator(torch.randn(count, self.options.latent, 1, 1, generator=generator))
        return images

    def sample_losses(self, model: Gan, inputs: Tensor, targets: Tensor) -> Tensor:
        raise UserError(
            "dataset.sampler: a GAN has no per-sample loss, so it cannot rank samples by difficulty."
        )

    def deployable(self, model: Gan) -> tuple[nn.Module, Tensor]:
        return model.generator, torch.zeros(2, self.options.latent, 1, 1)
