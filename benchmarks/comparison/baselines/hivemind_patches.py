"""Patches for hivemind, whose last release predates the PyTorch and NumPy versions used here."""

import numpy as np
import torch

# On import it compiles unused layers with a function that PyTorch has removed.
torch.jit.script = lambda function: function
import hivemind  # noqa: E402

# It calls int() on a one-element array, which NumPy rejects; only small tensors would be averaged.
hivemind.compression.quantization.int = lambda value: int(np.asarray(value).item())
