"""CSV files: a row of numbers for each sample, or the names of image files, with a column of labels."""

import csv
import io
import math
import posixpath
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from unicodedata import normalize

import numpy as np

from gradchord.config.errors import UserError, suggest_name
from gradchord.models.data.arrays import read_arrays
from gradchord.models.data.file_source import FileSource, normalize_nfc, open_file_source
from gradchord.models.data.image_directory import read_image_files
from gradchord.models.data.images import is_image
from gradchord.models.data.sample_source import Array, SampleSource, convert_targets
from gradchord.models.data.splits import find_directory_splits, find_splits

LABEL_COLUMNS = ("label", "labels", "class", "target")
MISSING_VALUES = ("", "NA", "N/A", "#N/A", "NaN", "nan", "?")
ROW_NUMBER_COLUMNS = ("", "id", "index", "unnamed: 0")
"""Excluded from the features: they identify rows, and in sorted data they would leak the label."""
PIXEL_COLUMN = re.compile(r"pixel_?\d+|\d+x\d+")

Row = tuple[int, list[str]]


class CsvFile:
    def __init__(self, files: FileSource, name: str, label: str | None) -> None:
        self.name, self.display_path = name, files.format_path(name)
        try:
            self._text = files.read_required(name).decode("utf-8-sig")
            self._text = re.sub(r"\Asep=.(?=[\r\n])", "", self._text)  # Excel's delimiter declaration
        except UnicodeDecodeError:
            raise UserError(f"dataset: {self.display_path} is not UTF-8. Save it as 'CSV UTF-8'.") from None
        first_line = re.split(r"[\r\n]", self._text.lstrip()[:1_000_000], maxsplit=1)[0]
        self._delimiter = max(",;\t", key=first_line.count)
        self.header = next(self._iter_all_rows(), (0, []))[1]
        lowercase_header = [column.lower() for column in self.header]
        label_names = (
            [label.lower()]
            if label
            else [column for column in lowercase_header if column in LABEL_COLUMNS] or ["y"]
        )
        label_indices = [index for index, column in enumerate(lowercase_header) if column in label_names]
        if len(label_indices) > 1:
            names = " and ".join(self.header[index] for index in label_indices)
            raise UserError(
                f"dataset: {self.display_path} has the columns {names}. Set dataset.label to just one."
            )
        self.label_index = label_indices[0] if label_indices else None
        self.feature_indices = [
            i
            for i, column in enumerate(lowercase_header)
            if i != self.label_index and column not in ROW_NUMBER_COLUMNS
        ]

    def iter_rows(self) -> Iterator[Row]:
        rows = self._iter_all_rows()
        next(rows, None)
        for line_number, cells in rows:
            if len(cells) < len(self.header) or any(cells[len(self.header) :]):
                raise UserError(
                    f"dataset: {self.display_path}, line {line_number}: "
                    f"{len(cells)} values for {len(self.header)} columns."
                )
            if self.label_index is not None and cells[self.label_index] in MISSING_VALUES:
                raise UserError(f"dataset: {self.display_path}, line {line_number}: the label is missing.")
            yield line_number, cells

    def get_first_row(self) -> list[str]:
        return next(self.iter_rows(), (0, []))[1]

    def find_image_column(self) -> int | None:
        return next((column for column, cell in enumerate(self.get_first_row()) if is_image(cell)), None)

    def require_number(self, line_number: int, column: int, text: str) -> float:
        if (value := self.parse_number(text)) is None:
            raise UserError(
                f"dataset: {self.display_path}, line {line_number}: {self.header[column]} "
                f"should be a plain number, got {text!r:.80}. Fix it, or remove the column."
            )
        return value

    def parse_number(self, text: str) -> float | None:
        if not text.isascii():
            text = normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        # With another delimiter, a comma is a decimal separator, except in the ambiguous form 1,234.
        if self._delimiter != "," and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
            text = text.replace(",", ".")
        try:
            return value if math.isfinite(value := float(text)) and "_" not in text else None
        except ValueError:
            return None

    def _iter_all_rows(self) -> Iterator[Row]:
        reader = csv.reader(
            io.StringIO(self._text, newline=""), delimiter=self._delimiter, skipinitialspace=True
        )
        try:
            for cells in reader:
                if any(cells := [normalize_nfc(cell.strip()) for cell in cells]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise UserError(f"dataset: {self.display_path}, line {reader.line_num}: {error}") from None


def read_csv_files(
    files: FileSource, names: list[str], label: str | None, needs_labels: bool
) -> SampleSource:
    """Read one CSV file, or a pair of training and held-out files."""
    splits = find_splits(names)
    if len(splits or names) != 1:
        raise UserError(
            f"dataset: {files.path} contains {len(names)} CSV files. Specify the one to train on."
        )
    tables = [CsvFile(files, name, label) for name in (splits.popitem() if splits else names)]
    return _read_tables(files, tables, label, needs_labels)


def read_single_csv(
    files: FileSource, label: str | None, needs_labels: bool
) -> tuple[SampleSource, FileSource]:
    """Read a CSV file that the job names directly. Images that it lists are found in its directory."""
    table = CsvFile(files, files.names[0], label)
    if table.find_image_column() is not None:
        # Read it again through the new source, so that the dataset digest covers exactly the parsed text.
        table = CsvFile(files := open_file_source(files.path), table.name, label)
    return _read_tables(files, [table], label, needs_labels), files


def _read_tables(
    files: FileSource, csv_files: list[CsvFile], label: str | None, needs_labels: bool
) -> SampleSource:
    first, *others = csv_files
    if label and first.label_index is None:
        raise UserError(
            f"dataset.label: {first.display_path} has no column '{label}'. "
            f"{suggest_name(label, first.header[:30])}"
        )
    if not first.get_first_row() or not first.feature_indices:
        raise UserError(f"dataset: {first.display_path} has no rows of data under a header row.")
    if needs_labels and first.label_index is None:
        raise UserError(
            f"dataset: this model needs labels. Set dataset.label to their column in {first.display_path}, "
            f"whose first line names {', '.join(first.header[:30])}."
        )
    # A competition's test file has no labels.
    tables = [
        first,
        *(table for table in others if first.label_index is None or table.label_index is not None),
    ]
    if any(table.header != first.header for table in tables):
        raise UserError(f"dataset: {first.display_path} and {tables[1].display_path} have different columns.")
    column = first.find_image_column()
    return (
        _read_numeric_rows(tables, needs_labels)
        if column is None
        else _read_listed_images(files, tables, column, needs_labels)
    )


def is_image_label_file(files: FileSource, name: str) -> bool:
    """Whether a CSV file next to images lists them with labels. It may be unrelated to them."""
    with suppress(UserError):
        table = CsvFile(files, name, None)
        return table.label_index is not None and table.find_image_column() is not None
    return False


def _read_numeric_rows(tables: list[CsvFile], needs_labels: bool) -> SampleSource:
    first, values, cumulative_counts, labels = tables[0], array("f"), [], _Labels()
    for table in tables:
        for line_number, cells in table.iter_rows():
            values.extend(
                [table.require_number(line_number, column, cells[column]) for column in table.feature_indices]
            )
            labels.add_row(table, line_number, cells)
        cumulative_counts.append(len(values) // len(first.feature_indices))
    inputs: Array = np.frombuffer(values, np.float32).reshape(cumulative_counts[-1], -1)
    columns, side = (
        tuple(first.header[column] for column in first.feature_indices),
        math.isqrt(inputs.shape[1]),
    )
    has_pixel_columns = side**2 == len(columns) and all(
        PIXEL_COLUMN.fullmatch(column.lower()) for column in columns
    )
    if has_pixel_columns and np.array_equal(inputs, inputs.clip(0, 255).round()):
        inputs, columns = inputs.astype(np.uint8).reshape(-1, side, side), ()
    source = read_arrays(
        inputs,
        labels.to_array(needs_labels),
        cumulative_counts[-1] - cumulative_counts[0],
        needs_labels=needs_labels,
    )
    return replace(source, columns=columns, files=[table.name for table in tables])


def _read_listed_images(
    files: FileSource, tables: list[CsvFile], column: int, needs_labels: bool
) -> SampleSource:
    """A row identifies an image by its path relative to the CSV file, or by its base name if unique."""
    paths = {normalize_nfc(name): name for name in files.names if is_image(name)}
    by_name: dict[str, list[str]] = {}
    for path, name in paths.items():
        by_name.setdefault(posixpath.basename(path), []).append(name)
    listed, cumulative_counts, labels = dict[str, None](), [], _Labels()
    for table in tables:
        directory = posixpath.dirname(normalize_nfc(table.name))
        for line_number, cells in table.iter_rows():
            listed_path = cells[column].replace("\\", "/")
            exact = paths.get(posixpath.normpath(posixpath.join(directory, listed_path)))
            matches = [exact] if exact else by_name.get(listed_path, [])
            if len(matches) != 1:
                problem = f"there are {len(matches)} images called" if matches else "there is no image"
                raise UserError(
                    f"dataset: {table.display_path}, line {line_number}: {problem} {listed_path}."
                )
            if matches[0] in listed:  # it could be both trained on and held out
                raise UserError(
                    f"dataset: {table.display_path}, line {line_number}: {listed_path} is listed twice."
                )
            listed[matches[0]] = None
            labels.add_row(table, line_number, cells)
        cumulative_counts.append(len(listed))
    names, raw_targets, held_out_count = (
        list(listed),
        labels.to_array(needs_labels),
        cumulative_counts[-1] - cumulative_counts[0],
    )
    if not held_out_count and (splits := find_directory_splits(names)):
        train_indices, held_out_indices = (
            [index for index, name in enumerate(names) if directories.intersection(name.split("/")[:-1])]
            for directories in (set(splits), set(splits.values()))
        )
        train_indices = sorted(set(train_indices) - set(held_out_indices))
        names, held_out_count = (
            [names[index] for index in train_indices + held_out_indices],
            len(held_out_indices),
        )
        raw_targets = None if raw_targets is None else raw_targets[train_indices + held_out_indices]
    targets, classes = (None, ()) if raw_targets is None else convert_targets(raw_targets, needs_labels)
    source = read_image_files(files, names, targets, classes, held_out_count)
    return replace(source, files=[*(table.name for table in tables), *names])


class _Labels:
    """Collects labels, as numbers if all are numeric and otherwise as strings."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._numbers = array("d")
        self._first_non_numeric: tuple[CsvFile, int, int, str] | None = None

    def add_row(self, table: CsvFile, line_number: int, cells: list[str]) -> None:
        if table.label_index is not None:
            self._texts.append(text := cells[table.label_index])
            if (number := table.parse_number(text)) is not None:
                self._numbers.append(number)
            elif not self._first_non_numeric:
                self._first_non_numeric = table, line_number, table.label_index, text

    def to_array(self, needs_labels: bool) -> Array | None:
        numbers = np.array(self._numbers)
        are_integers = (
            numbers == numbers.round()
        ).all()  # spreadsheets and pandas may write the label 3 as 3.0
        if not self._first_non_numeric:
            return (numbers.astype(np.int64) if are_integers else numbers) if self._texts else None
        is_mostly_numeric = 2 * len(numbers) > len(self._texts)
        if not are_integers or (
            is_mostly_numeric and not needs_labels
        ):  # regression targets with an invalid value
            CsvFile.require_number(*self._first_non_numeric)
        return np.array(self._texts)
