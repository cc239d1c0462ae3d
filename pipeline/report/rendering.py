"""The templates, which show every value as text."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from pipeline.report import charts, numbers

#: A job that lists its centres can be long, and the page must stay small.
MOST_JOB_CHARACTERS = 50_000


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": numbers.short, "share": numbers.share, "apart": numbers.apart}
    environment.filters["count"] = "{:,}".format
    colours = [f"#{bytes(shade).hex()}" for shade in charts.SHADES]
    environment.globals |= {"charts": charts, "colours": colours}
    return environment


def render(template: str, **values: Any) -> bytes:
    """A path that is no Unicode may be in a message."""
    return _environment().get_template(template).render(**values).encode(errors="backslashreplace")
