"""The distance between generated and real images, measured without a pretrained network."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, conv2d


def extract_random_features(images: Tensor) -> Tensor:
    """Pooled responses of three layers of fixed random filters: texture, parts and coarse layout."""
    rng = np.random.RandomState(0)  # NumPy keeps this stream the same in every version
    features = []
    for width, pool_size in ((16, 1), (32, 1), (48, 2)):
        filters = torch.from_numpy(rng.standard_normal((width, images.shape[1], 3, 3))).float()
        images = conv2d(images, filters * (2 / filters[0].numel()) ** 0.5, stride=2, padding=1).relu_()
        features.append(adaptive_avg_pool2d(images, pool_size).flatten(1))
    return torch.cat(features, dim=1) * 10


def compute_frechet_distance(real: Tensor, fake: Tensor) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of feature rows."""
    real, fake = real.double(), fake.double()
    real_covariance, fake_covariance = real.T.cov(), fake.T.cov()
    eigenvalues, eigenvectors = torch.linalg.eigh(real_covariance)
    covariance_root = eigenvectors * eigenvalues.clamp(min=0).sqrt()
    cross_trace = (
        torch.linalg.eigvalsh(covariance_root.T @ fake_covariance @ covariance_root).clamp(min=0).sqrt().sum()
    )
    mean_distance = (real.mean(0) - fake.mean(0)).square().sum()
    return max(
        0.0, float(mean_distance + real_covariance.trace() + fake_covariance.trace() - 2 * cross_trace)
    )
