import math
from typing import get_args

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from gradchord.config.job import CodecName
from gradchord.models.flat_model import Buffers
from gradchord.tasks.codecs import make_codecs
from gradchord.tasks.codecs.feedback import ErrorFeedback
from gradchord.tasks.messages import SPARSE_CODECS
from gradchord.tasks.payloads import NO_BUFFERS, InvalidPayloadError, Payload, get_packed_size, unpack_payload

BUFFERS = Buffers(torch.ones(3), torch.ones(1, dtype=torch.int64))
MAX_RELATIVE_ERRORS = {"none": 0, "bf16": 2**-8, "int8": 0.005, "int4": 0.073}
"""As a fraction of the vector's largest absolute value."""

SHAPES = st.lists(st.lists(st.integers(1, 20), max_size=3).map(torch.Size), min_size=1, max_size=3)


def create_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def decode_parts(codec, parts, size, weight=1.0):
    codec.decode_into(parts, target := torch.zeros(size), weight)
    return target


@pytest.mark.parametrize("method", [*get_args(CodecName), *SPARSE_CODECS])
@hypothesis_settings(max_examples=30)
@given(SHAPES, st.sampled_from([0, 1e-6, 1, 1e6]))
def test_round_trip_has_declared_size_and_bounded_error(method, shapes, scale):
    vector, codec = create_noise(sum(shape.numel() for shape in shapes)) * scale, make_codecs(shapes)[method]
    content = Payload(codec.encode(vector), BUFFERS).to_bytes()
    assert len(content) == get_packed_size(codec, BUFFERS)
    parts = unpack_payload(content, codec, BUFFERS).parts
    error = decode_parts(codec, parts, len(vector), weight=2) / 2 - vector
    if method in MAX_RELATIVE_ERRORS:
        assert error.abs().max() <= MAX_RELATIVE_ERRORS[method] * vector.abs().max()
    else:
        assert error.norm() <= vector.norm()


@pytest.mark.parametrize(("method", "max_error"), [("int4", 0.13), ("1bit", 0.77), ("topk", 0.95)])
def test_multi_chunk_vector_keeps_element_order(method, max_error):
    vector = create_noise(300_001)
    codec = make_codecs([vector.shape])[method]
    restored = decode_parts(codec, codec.encode(vector), len(vector))
    for chunk, expected_chunk in zip(restored.chunk(9), vector.chunk(9), strict=True):
        assert (chunk - expected_chunk).norm() < max_error * expected_chunk.norm()


def test_stochastic_rounding_is_unbiased():
    torch.manual_seed(0)
    vector, codec = create_noise(256), make_codecs([torch.Size([256])])["int4"]
    mean = sum(decode_parts(codec, codec.encode(vector, unbiased=True), 256) for _ in range(400)) / 400
    assert (mean - vector).abs().max() < 0.05


def test_sign_codec_preserves_scale_and_outliers():
    codec, one_hot = make_codecs([torch.Size([1280])])["1bit"], torch.eye(1280)[5]
    vector = create_noise(1280)
    assert torch.isclose(decode_parts(codec, codec.encode(vector), 1280) @ vector, vector @ vector, 0.01)
    assert torch.allclose(decode_parts(codec, codec.encode(one_hot), 1280), one_hot, atol=0.01)


def test_powersgd_reconstructs_low_rank_matrix():
    matrix = create_noise(40, 3) @ create_noise(3, 60)
    codec = make_codecs([matrix.shape])["powersgd"]
    restored = decode_parts(codec, codec.encode(matrix.flatten()), 2400)
    assert torch.allclose(restored, matrix.flatten(), atol=0.1)


@pytest.mark.parametrize("method", ["topk", "powersgd"])
def test_error_feedback_converges_to_the_update(method):
    torch.manual_seed(0)
    update, feedback, codec = create_noise(1024), ErrorFeedback(), make_codecs([torch.Size([32, 32])])[method]
    total = sum(decode_parts(codec, feedback.encode(codec, update.clone()), 1024) for _ in range(500))
    assert (total / 500 - update).norm() < 0.12 * update.norm()


@pytest.mark.parametrize(
    ("corrupt_tensors", "message"),
    [
        (lambda tensors: tensors.pop("floats"), "do not match"),
        (lambda tensors: tensors.update(codes=tensors["codes"][1:].clone()), "do not match"),
        (lambda tensors: tensors.update(scales=tensors["scales"].float()), "do not match"),
        (lambda tensors: tensors["scales"].fill_(torch.inf), "NaN or infinity"),
        (lambda tensors: tensors["floats"].fill_(torch.nan), "NaN or infinity"),
    ],
)
def test_malformed_payload_is_rejected(corrupt_tensors, message):
    codec = make_codecs([torch.Size([300])])["int4"]
    tensors = safetensors.torch.load(Payload(codec.encode(create_noise(300)), BUFFERS).to_bytes())
    corrupt_tensors(tensors)
    with pytest.raises(InvalidPayloadError, match=message):
        unpack_payload(safetensors.torch.save(tensors), codec, BUFFERS)
    with pytest.raises(InvalidPayloadError, match="not a safetensors"):
        unpack_payload(b"\x80\x04pickle", codec, BUFFERS)


@pytest.mark.parametrize("method", SPARSE_CODECS)
def test_sparse_codec_keeps_the_largest_values_of_each_chunk(method):
    kept_count, vector = int(method.removeprefix("sparse")), create_noise(300 * 1024)
    codec = make_codecs([vector.shape])[method]
    restored, chunks = (
        decode_parts(codec, codec.encode(vector), len(vector)).view(300, -1),
        vector.view(300, -1),
    )
    is_kept = restored != 0
    assert (is_kept.sum(1) == kept_count).all()
    assert torch.equal(restored.sign()[is_kept], chunks.sign()[is_kept])
    smallest_kept, largest_omitted = (
        chunks.abs()[is_kept].view(300, -1).amin(1),
        (chunks.abs() * ~is_kept).amax(1),
    )
    assert (smallest_kept > 0.999 * largest_omitted).all()

    value_bits, scale_bits = 2 * kept_count, 32
    entropy_bits = math.log2(math.comb(1024, kept_count))
    index_bits = (
        8 * sum(part.nbytes for part in codec.encode(vector).values()) / 300 - value_bits - scale_bits
    )
    assert index_bits < entropy_bits + 2 * kept_count


@given(st.sampled_from(["gaps", "planes"]), st.integers(0, 2**16), st.integers(1, 255))
def test_corrupt_sparse_payload_is_rejected_or_decodes_in_bounds(name, index, mask):
    codec = make_codecs([torch.Size([3000])])["sparse32"]
    parts = codec.encode(create_noise(3000))
    parts[name].view(-1)[index % parts[name].numel()] ^= mask
    try:
        payload = unpack_payload(Payload(parts, BUFFERS).to_bytes(), codec, BUFFERS)
    except InvalidPayloadError as error:
        assert "indices" in str(error)
    else:
        assert decode_parts(codec, payload.parts, 3000).abs().max() <= parts["scales"].max()


def test_payload_without_buffers_takes_the_reference_buffers():
    codec = make_codecs([torch.Size([300])])["int4"]
    content = Payload(codec.encode(create_noise(300)), NO_BUFFERS).to_bytes()
    assert len(content) == get_packed_size(codec, NO_BUFFERS) < get_packed_size(codec, BUFFERS)
    assert unpack_payload(content, codec, BUFFERS).buffers is BUFFERS
