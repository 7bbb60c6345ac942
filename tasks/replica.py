"""The copy of the weights that is bit-identical on the coordinator and on every worker."""

import xxhash

from gradchord.config.job import CodecName
from gradchord.models.flat_model import FlatModel
from gradchord.tasks.codecs import make_codecs
from gradchord.tasks.messages import WireCodec
from gradchord.tasks.payloads import InvalidPayloadError, Payload, unpack_payload


class Replica:
    def __init__(self, flat_model: FlatModel, delta_codec: CodecName) -> None:
        self.codecs = make_codecs(flat_model.shapes)
        self.delta_codec = delta_codec
        """That of blocking iterations."""
        self.parameters = flat_model.parameters.clone()
        self.buffers = flat_model.get_buffers()
        self.iteration = 0
        self._variance_mask = flat_model.get_variance_mask()

    def unpack_payload(self, content: bytes, codec: WireCodec) -> Payload:
        """Parse an update, delta or snapshot, and validate it against this model."""
        payload = unpack_payload(content, self.codecs[codec], self.buffers)
        if (payload.buffers.floats[self._variance_mask] < 0).any():
            raise InvalidPayloadError("the payload contains a negative variance")
        return payload

    def apply_delta(self, delta: Payload, codec: WireCodec) -> None:
        self.codecs[codec].decode_into(delta.parts, self.parameters)
        self.buffers = delta.buffers
        self.iteration += 1

    def compute_digest(self) -> str:
        """The digest detects drift and corruption, not forgery, so a non-cryptographic hash suffices."""
        digest = xxhash.xxh3_128()
        for tensor in (self.parameters, *self.buffers):
            digest.update(tensor.cpu().numpy())
        return digest.hexdigest()

    def create_snapshot(self) -> bytes:
        return Payload(self.codecs["none"].encode(self.parameters), self.buffers).to_bytes()

    def load_snapshot(self, snapshot: bytes, iteration: int) -> None:
        payload = self.unpack_payload(snapshot, "none")
        self.parameters.copy_(payload.parts["values"])
        self.buffers = payload.buffers
        self.iteration = iteration
