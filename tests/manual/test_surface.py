"""What was released keeps working. A line of released.txt changes only with an upgrade step."""

from pathlib import Path

from surface import surface

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())


def test_no_released_name_parameter_flag_or_key_is_lost():
    assert sorted(RELEASED - surface()) == []


def test_what_is_new_is_listed():
    assert sorted(surface() - RELEASED) == []
