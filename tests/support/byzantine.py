"""Makes a member's worker compute each unit and then upload a corrupted update."""

import torch

from gradchord.tasks.codecs.feedback import ErrorFeedback
from gradchord.tasks.payloads import Payload

CORRUPTION_KINDS = ("nan", "noise", "scaled", "flipped", "zeros", "replay")


def corrupt_updates(kind, correct_unit_count=0):
    """Call this in the worker's process before it starts. The first units are not corrupted."""
    original_encode, sent_updates = ErrorFeedback.encode, []

    def encode_corrupted(self, codec, update):
        sent_updates.append(update.clone() if len(sent_updates) <= correct_unit_count else None)
        if len(sent_updates) <= correct_unit_count:
            return original_encode(self, codec, update)
        noise = torch.randn_like(update)
        corrupted_updates = {
            "nan": update * torch.nan,
            "noise": noise * update.norm() / noise.norm(),
            "scaled": update * 1000,
            "flipped": -update,
            "zeros": update * 0,
            "replay": sent_updates[correct_unit_count].clone(),  # stochastic rounding changes its digest
        }
        return original_encode(self, codec, corrupted_updates[kind])

    ErrorFeedback.encode = encode_corrupted
    if kind == "nan":
        Payload.is_finite = lambda _: True
