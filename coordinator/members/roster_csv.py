"""Parsing a class roster exported by a spreadsheet or a learning platform."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from gradchord.config.errors import UserError
from gradchord.coordinator.postgres.members import MAX_MEMBERS, Person, find_matches, index_people

MAX_ROSTER_BYTES = 5_000_000
MAX_HEADER_SEARCH_ROWS = 10
COLUMN_HEADERS = {
    "name": ("name", "fullname", "studentname", "student", "displayname", "member", "participant"),
    "first": ("firstname", "givenname", "first", "forename"),
    "last": ("lastname", "surname", "familyname", "last"),
    "student_id": ("studentid", "sisuserid", "idnumber", "studentnumber", "orgdefinedid", "id", "username"),
    "email": ("email", "emailaddress", "mail"),
}
"""The headers that learning platforms use for each field, most specific first."""
NON_PERSON_PATTERN = (
    r"(?i)points possible|student, test|test student|(grand )?total:?|(class |overall )?average|\W*"
)
"""Matches the summary and placeholder rows that platforms and spreadsheets add."""


def read_roster(path: Path) -> list[Person]:
    rows = _read_rows(path)
    header_index = next(
        (
            index
            for index, (_, cells) in enumerate(rows[:MAX_HEADER_SEARCH_ROWS])
            if _get_name_columns(_find_columns(cells))
        ),
        None,
    )
    if header_index is None:
        raise UserError(
            f"{path} needs a row of headings, with 'Name' or with 'First name' and 'Last name'. "
            "'Student ID' and 'Email' are read too."
        )
    header = rows[header_index][1]
    columns, people_by_line = _find_columns(header), {}
    for line, cells in rows[header_index + 1 :]:
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: more values than headings. Put a name with a comma in quotes."
            )
        values = {key: cells[index] if index < len(cells) else "" for key, index in columns.items()}
        name = " ".join(filter(None, map(values.get, _get_name_columns(columns))))
        student_id, email = (
            re.sub(r"^(\d+)[.,]0$", r"\1", values.get("student_id", "")),
            values.get("email", ""),
        )
        if cells == header or (
            re.fullmatch(NON_PERSON_PATTERN, name) and (name or not (student_id or email))
        ):
            continue
        try:
            if re.fullmatch(r"\d[.,]\d+E\+\d+", student_id):
                raise UserError(f"a spreadsheet has rounded the ID to {student_id}. Export the roster again.")
            people_by_line[line] = Person(name or email, student_id, email)
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
    if not 0 < len(people_by_line) <= MAX_MEMBERS:
        raise UserError(
            f"{path} lists {len(people_by_line):,} people. A roster should have from 1 to {MAX_MEMBERS:,}."
        )
    return _deduplicate_people(people_by_line, path)


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    if path.stat().st_size > MAX_ROSTER_BYTES:
        raise UserError(f"{path} is too large for a roster: the limit is {MAX_ROSTER_BYTES // 10**6} MB.")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not a CSV file in UTF-8. Save it as 'CSV UTF-8'.") from None

    if text.count('"') % 2:  # the following lines would be parsed as one field
        raise UserError(f"{path} has a quote that is never closed.")

    def parse_rows(delimiter: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = (
            (reader.line_num, [unicodedata.normalize("NFC", " ".join(value.split())) for value in row])
            for row in reader
        )
        return [(line, cells) for line, cells in rows if any(cells)]

    try:
        # Choose the delimiter that yields the most recognized headers.
        return max(
            map(parse_rows, ",;\t|"),
            key=lambda rows: max(
                [len(_find_columns(value)) for _, value in rows[:MAX_HEADER_SEARCH_ROWS]] or [0]
            ),
        )
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file: {error}") from None


def _find_columns(cells: list[str]) -> dict[str, int]:
    normalized = [re.sub(r"[^a-z]", "", cell.lower()) for cell in cells]
    matches = {
        key: [normalized.index(header) for header in headers if header in normalized]
        for key, headers in COLUMN_HEADERS.items()
    }
    return {key: indices[0] for key, indices in matches.items() if indices}


def _get_name_columns(columns: dict[str, int]) -> list[str]:
    """Return the columns that form a person's name."""
    if "first" in columns and "last" in columns:
        return ["first", "last"]
    return [key for key in ("first", "name", "last") if key in columns] if "name" in columns else []


def _deduplicate_people(people_by_line: dict[int, Person], path: Path) -> list[Person]:
    """Platforms list a student once per section. Rows that share only a name may be different people."""
    people = list(
        dict.fromkeys(person for person in people_by_line.values() if person.student_id or person.email)
    )
    people += (person for person in people_by_line.values() if not (person.student_id or person.email))
    people_index = index_people(people)
    for person in people:
        if len(matches := find_matches(person, people_index)) > 1:
            line_numbers = " and ".join(
                str(line) for line, other in people_by_line.items() if other in matches
            )
            raise UserError(
                f"{path}, lines {line_numbers}: cannot tell whether {person.name} is one person or two. "
                "Remove a line, or give each its own 'Student ID' or 'Email'."
            )
    line_by_identity = {id(person): line for line, person in people_by_line.items()}
    return sorted(people, key=lambda person: line_by_identity[id(person)])
