"""A small variational autoencoder: `python -m coordinator run examples/vae.yaml`."""

import math

import torch
from torch import nn

from gradchord import Recipe

LATENT_SIZE = 16


class Vae(Recipe):
    batch_size = 32
    lr = 3e-3

    def build(self):
        pixel_count = math.prod(self.data.shape)
        encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(pixel_count, 256), nn.ReLU(), nn.Linear(256, 2 * LATENT_SIZE)
        )
        decoder = nn.Sequential(
            nn.Linear(LATENT_SIZE, 256), nn.ReLU(), nn.Linear(256, pixel_count), nn.Tanh()
        )
        return nn.ModuleDict(
            {"encoder": encoder, "decoder": decoder.append(nn.Unflatten(1, self.data.shape))}
        )

    def loss(self, model, inputs, targets):
        mean, log_variance = model.encoder(inputs).float().chunk(2, dim=1)
        reconstruction = model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return ((reconstruction - inputs).square().sum() + divergence) / len(inputs)

    def schedule(self, progress):
        return min(1, 2 * (1 - progress))

    def sample(self, model, count, generator):
        return model.decoder(torch.randn(count, LATENT_SIZE, generator=generator))

    def deployable(self, model):
        return model.decoder, torch.zeros(2, LATENT_SIZE)
