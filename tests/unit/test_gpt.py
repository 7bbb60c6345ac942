import codecs
import math
import random
import unicodedata
import zipfile

import numpy as np
import pytest
import torch

from gradchord.config.errors import UserError
from gradchord.config.job import ModelSpec
from gradchord.models.data.text import read_sequences
from gradchord.models.evaluation import evaluate_model, generate_text
from gradchord.models.flat_model import FlatModel
from gradchord.models.recipe import DataInfo
from gradchord.models.registry import make_recipe
from gradchord.models.training import Trainer

TEXT = "".join(random.Random(0).choices(["naïve ", "chord ", "gradient\n", "日本 "], k=2000))
MODEL = ModelSpec.parse({"name": "gpt", "width": 32, "depth": 1, "context": 16})


def read_content(path, content):
    path.write_bytes(content)
    return read_sequences(path, 17)


def create_flat_model():
    return FlatModel(make_recipe(MODEL, DataInfo((17,), kind="integer")), seed=0)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["bom", "crlf", "cr", "nfd"],
)
def test_saved_variant_gives_the_same_sequences(tmp_path, content):
    expected = read_content(tmp_path / "clean.txt", TEXT.encode())
    assert all(map(np.array_equal, read_content(tmp_path / "variant.txt", content), expected, strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "is not UTF-8"),
        (TEXT.encode("utf-16-le"), "is not UTF-8"),
        (TEXT.encode("cp1252", "ignore"), "is not UTF-8"),
        (b"short", "needs at least 170"),
        (b"a" * 1000, "repeats one sequence"),
    ],
    ids=["utf-16", "utf-16-le", "cp1252", "short", "constant"],
)
def test_unusable_text_is_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_content(tmp_path / "book.txt", content)


def test_directory_and_archive_give_the_same_sequences_without_binary_files(tmp_path, caplog):
    files = {"a.txt": TEXT.encode(), "b.py": TEXT[::-1].encode(), "cover.png": b"\x89PNG\0"}
    (tmp_path / "books").mkdir()
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as archive:
        for name, content in reversed(files.items()):
            (tmp_path / "books" / name).write_bytes(content)
            archive.writestr(name, content)
    expected = read_content(tmp_path / "joined.txt", files["a.txt"] + b"\n\n" + files["b.py"])
    for name in "books", "books.zip":
        assert all(map(np.array_equal, read_sequences(tmp_path / name, 17), expected, strict=True))
    assert "such as cover.png" in caplog.text


def test_no_held_out_sequence_is_trained_on(tmp_path):
    train, held_out = read_content(tmp_path / "book.txt", TEXT.encode())
    assert 0.09 < len(held_out) / len(train) < 0.13
    assert not set(map(bytes, train)) & set(map(bytes, held_out))


def test_logits_depend_only_on_earlier_bytes():
    flat_model, tokens = create_flat_model(), torch.arange(16).repeat(2, 1)
    flat_model.parameters.normal_(generator=torch.Generator().manual_seed(0))
    tokens[1, 10] = 200
    first, second = flat_model.model(tokens)
    torch.testing.assert_close(first[:10], second[:10])
    assert not torch.allclose(first[11], second[11])


def test_training_lowers_bits_per_byte_and_samples_the_vocabulary(tmp_path):
    train, held_out = (
        torch.from_numpy(each).long() for each in read_content(tmp_path / "book.txt", TEXT.encode())
    )
    flat_model = create_flat_model()
    recipe, model, trainer = flat_model.recipe, flat_model.model, Trainer(flat_model, "fp32")
    batches = [(held_out, torch.zeros(len(held_out)))]
    assert evaluate_model(recipe, model, batches)["bits_per_byte"] == pytest.approx(math.log2(256))
    for batch in train.split(16) * 3:
        trainer.step(batch, torch.zeros(len(batch)))
    assert evaluate_model(recipe, model, batches)["bits_per_byte"] < 1
    assert "chord " in generate_text(recipe, model)


def test_images_are_rejected():
    with pytest.raises(UserError, match="gpt needs a text file"):
        make_recipe(MODEL, DataInfo((1, 8, 8)))
