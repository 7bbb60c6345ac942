"""Parsing rosters and invites, and writing CSV files."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradchord.config.errors import UserError
from gradchord.config.files import format_csv
from gradchord.config.invite import Invite
from gradchord.coordinator.members.roster_csv import read_roster
from gradchord.coordinator.postgres.members import Person

EXPECTED_PEOPLE = [Person("Zoë Ünal", "7", "z@example.org"), Person("Wei Li", "8", "w@example.org")]


def parse_roster(tmp_path, text, encoding="utf-8"):
    (tmp_path / "class.csv").write_bytes(text.encode(encoding))
    return read_roster(tmp_path / "class.csv")


@pytest.mark.parametrize(
    "text",
    [
        "Name,ID,Email\nZoë Ünal,7.0,z@example.org\nWei Li,8,w@example.org\nTotal,15,\n---,,",
        "\ufeffsep=;\r\nFirst name;Surname;ID number;Email address\r\n"
        "Zoë;Ünal;7;z@example.org\r\n;;;\r\nWei;Li;8;w@example.org",
        "Biology, spring\n\nLast Name\tFirst Name\tUsername\tStudent ID\tE-mail\n"
        "Ünal\tZoe\u0308\tzu\t7\tz@example.org\nLi\u00a0\t Wei\twl\t8\tw@example.org\n",
        "Student,ID,SIS User ID,Email,Section\n    Points Possible,,,,\nZoë Ünal,1,7,z@example.org,A\n"
        'Wei Li,2,8,w@example.org,A\nWei Li,2,8,w@example.org,B\n"Student, Test",3,,,A\n',
    ],
)
def test_roster_export_formats_parse_identically(tmp_path, text):
    assert parse_roster(tmp_path, text) == EXPECTED_PEOPLE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Zoë Ünal\nWei Li\n", "needs a row of headings"),
        ("Name\n", "lists 0 people"),
        ("Name\nWei Li\nwei  li\n", "lines 2 and 3: cannot tell"),
        ("Name,ID\nWei Li,8\nZoë Ünal,8\n", "lines 2 and 3: cannot tell"),
        ("Name,ID\nLi, Wei,8\n", "line 2: more values"),
        ("Name,ID\nWei Li,2.02E+11\n", "line 2: a spreadsheet has rounded"),
        ("Name,ID\n,8\n", "line 2: A member needs a name"),
        ("Name\nWei\x1b[2J\n", "control character"),
        ('Name,ID\n"Wei Li,8\nZoë Ünal,7\n', "quote"),
    ],
)
def test_invalid_roster_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_roster(tmp_path, text)


def test_equal_names_with_distinct_ids_are_accepted(tmp_path):
    assert len(parse_roster(tmp_path, "Name,ID\nWei Li,8\nWei Li,9\n")) == 2


def test_non_utf8_roster_is_rejected(tmp_path):
    with pytest.raises(UserError, match="CSV UTF-8"):
        parse_roster(tmp_path, "Name\nZoë\n", "cp1252")


@given(st.text(" \t\"',;=+-@a1é", max_size=8), st.sampled_from(",;"))
def test_csv_cells_are_not_formulas_with_either_separator(name, separator):
    text = format_csv(["name", "units"], [[name, 3], ["id", name]]).decode("utf-8-sig")
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


@given(st.sampled_from(["lab.example.org", "10.0.0.7", "fe80::1"]), st.booleans(), st.integers(1, 100))
def test_invite_parses_when_line_wrapped_and_is_rejected_when_truncated(host, is_lan, split_index):
    invite = Invite("5e" * 16, host, 7443, "f0" * 32, is_lan)
    assert Invite.parse(f"Here: “{invite.text[:split_index]}\r\n {invite.text[split_index:]}”.") == invite
    with pytest.raises(UserError, match="invite is incomplete") as error:
        Invite.parse(invite.text[:-split_index])
    assert invite.secret not in str(error.value)
