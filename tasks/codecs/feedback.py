"""Error feedback: the compression error of one update is added to the next."""

from torch import Tensor

from gradchord.tasks.codecs.codec import Codec, Parts


class ErrorFeedback:
    def __init__(self) -> None:
        self._residual: Tensor | None = None

    def encode(self, codec: Codec, update: Tensor) -> Parts:
        """Modifies `update` in place."""
        if self._residual is not None:
            update.add_(self._residual)
        parts, self._residual = codec.encode(update, unbiased=True), None
        if codec.needs_feedback:
            codec.decode_into(parts, update, -1)
            self._residual = update.clone()
        return parts
