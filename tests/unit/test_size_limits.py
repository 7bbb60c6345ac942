"""A small input that declares or expands to a huge size is rejected before allocation."""

import gzip
import io
import json
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from PIL import Image

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.config.loading import load_job
from gradchord.config.settings import Settings
from gradchord.config.sweep import load_sweep
from gradchord.coordinator.jobs.preparation import validate_job
from gradchord.coordinator.results.output_directory import create_job
from gradchord.models.data.images import decode_images
from tests.support.processes import ROOT

MERGE_LEVELS = ", ".join(
    f"a{level}: &a{level} {{<<: [{', '.join([f'*a{level - 1}'] * 9)}]}}" for level in range(1, 13)
)
LIST_LEVELS = ", ".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 13)
)
NESTED_MERGES = f"{{a0: &a0 {{k: 1}}, {MERGE_LEVELS}}}"
LARGE_RECIPE = """
from torch import nn
from gradchord import Recipe

class Large(Recipe):
    def build(self):
        return nn.Sequential(*(nn.Linear(2**20, 2**20) for _ in range(8)))

class Deep(Recipe):
    def build(self):
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(2**20)))
"""


@contextmanager
def limit_address_space(additional_bytes):
    process = psutil.Process()
    soft_limit, hard_limit = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + additional_bytes, hard_limit))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, (soft_limit, hard_limit))


@pytest.fixture
def validate_document(tmp_path):
    """Limits the address space, so a regression fails its test instead of exhausting memory."""

    def validate_document(**document):
        spec = JobSpec.parse({"model": "mlp", "dataset": "synthetic"} | document)
        with limit_address_space(2**30):
            return validate_job(
                create_job(spec, tmp_path / "output"), Settings.model_construct(home=tmp_path)
            )

    return validate_document


@pytest.mark.parametrize(
    "text",
    [
        NESTED_MERGES,
        f"{{a0: &a0 [1], {LIST_LEVELS}, pairs: !!pairs [k: *a12]}}",
        f"{{a: &a {'x' * 30_000}, b: [{', '.join(['*a'] * 100)}]}}",
    ],
    ids=["merge keys", "aliases", "repeated string"],
)
def test_yaml_expansion_beyond_the_limit_is_rejected(text, tmp_path):
    (path := tmp_path / "job.yaml").write_text(text)
    for load_input in (
        lambda: load_job(str(path)),
        lambda: load_sweep(path),
        lambda: load_job("smoke", [f"model={text}"]),
    ):
        with limit_address_space(2**28), pytest.raises(UserError, match="aliases and merge keys"):
            load_input()


def test_ordinary_merge_keys_are_applied(tmp_path):
    (path := tmp_path / "sweep.yaml").write_text(
        "trials:\n- &a {priority: 1, evaluations: 2}\n- &b {<<: *a, priority: 3}\n- {<<: [*b, *a]}\n"
    )
    assert load_sweep(path)[0].trials == [{"priority": value, "evaluations": 2} for value in (1, 3, 3)]


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**6, 10**6), r"header of x\.npy declares 1,000,000,000,000 bytes"), ((0, 10**30), "cannot read")],
)
def test_oversized_npz_header_is_rejected(validate_document, tmp_path, shape, message):
    with zipfile.ZipFile(path := tmp_path / "data.npz", "w") as archive, archive.open("x.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with pytest.raises(UserError, match=message):
        validate_document(dataset=str(path))


def test_non_array_npz_entry_is_rejected(validate_document, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", "text")
        archive.writestr("y.npy", "text")
    with pytest.raises(UserError, match="cannot read"):
        validate_document(dataset=str(path))


@pytest.mark.parametrize(("suffix", "compress"), [("", bytes), (".gz", gzip.compress)])
def test_oversized_idx_header_is_rejected(validate_document, tmp_path, suffix, compress):
    path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(compress(struct.pack(">4I", 0x803, 4000, 1000, 1000)))
    with pytest.raises(UserError, match="corrupt or truncated"):
        validate_document(dataset=str(path))


@pytest.mark.parametrize("entry_type", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_oversized_tar_header_is_rejected(validate_document, tmp_path, entry_type):
    entry = tarfile.TarInfo("a.png")
    entry.type, entry.size = entry_type, 10**12
    (path := tmp_path / "data.tar").write_bytes(entry.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    with pytest.raises(UserError, match=r"data\.tar"):
        validate_document(dataset=str(path))


@pytest.mark.parametrize("side", [9000, 12_000, 10**6])
def test_oversized_image_is_skipped(side):
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    content = bytearray(file.getvalue())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with limit_address_space(2**27):
        assert decode_images([bytes(content)], 3, 8) == [None]


def test_oversized_safetensors_header_is_rejected(validate_document, tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [10**12], "data_offsets": [0, 10**12]}}).encode()
    for header_size in len(header), 10**12:
        (path := tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", header_size) + header)
        with pytest.raises(UserError, match="is corrupt"):
            validate_document(init_from=str(path))


@pytest.mark.parametrize(
    ("model", "image_size"),
    [
        ({"name": "mlp", "width": 65_536, "depth": 64}, 16),
        ({"name": "mlp", "width": 65_536, "depth": 1}, 1024),
        ({"name": "cnn", "width": 1024}, 1024),
        ({"name": "dcgan", "width": 512, "latent": 4096}, 128),
    ],
)
def test_oversized_built_in_model_is_rejected(validate_document, model, image_size):
    with pytest.raises(UserError, match=r"has [\d,]+ parameters, which need at least [\d,.]+ GB"):
        validate_document(model=model, dataset={"source": "synthetic", "image_size": image_size})


@pytest.mark.parametrize("model", ["{}/large.py:Deep", "resnet18"])
def test_other_model_is_rejected_while_it_is_built(validate_document, tmp_path, monkeypatch, model):
    (tmp_path / "large.py").write_text(LARGE_RECIPE)
    monkeypatch.setattr("gradchord.models.memory.get_memory_limit", lambda: 2**25)
    with pytest.raises(UserError, match=r"has at least [\d,]+ parameters"):
        validate_document(model=model.format(tmp_path))


def test_allocation_failure_is_a_user_error(validate_document, tmp_path):
    (tmp_path / "large.py").write_text(LARGE_RECIPE)
    with pytest.raises(UserError, match=r"(?s)could not be built.*allocate"):
        validate_document(model=f"{tmp_path}/large.py:Large")


def test_memory_check_does_not_import_the_compiler():
    """Some operators import torch._dynamo on the meta device, which would add seconds to each start."""
    script = """
import sys
from gradchord.models.memory import limit_model_memory
from gradchord.models.recipe import DataInfo
from gradchord.models.registry import BUILT_IN_RECIPES
for recipe in BUILT_IN_RECIPES.values():
    data = DataInfo((129,), kind="integer") if recipe.__name__ == "Gpt" else DataInfo((3, 32, 32), ("a", "b"))
    with limit_model_memory(recipe(data, recipe.Options())):
        print("torch._dynamo" in sys.modules or "sympy" in sys.modules)
"""
    assert set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).split()) == {b"False"}
