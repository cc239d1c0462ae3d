"""Flags that say how to read data. Each stands for the key of `input` with its name."""

from collections.abc import Callable
from typing import Any, get_args

import click

from kmeans_dask import defaults

_TABLE = [
    click.option("--format", help=f"If no ending says: {', '.join(get_args(defaults.Format))}."),
    click.option("--version", type=int, help="Delta's version or Iceberg's snapshot id."),
    click.option("--columns", help="The features, with commas between them."),
    click.option("--id-column", help="The column to carry through to exported labels."),
    click.option("--null-values", help="Text that means missing, with commas between values."),
    click.option("--separator", help="CSV: the character between cells, `tab` or `whitespace`."),
    click.option("--decimal", help="CSV: the decimal mark."),
    click.option("--thousands", help="CSV: the mark between thousands."),
    click.option("--encoding", help=f"CSV: {', '.join(get_args(defaults.Encoding))}."),
    click.option("--skip-rows", type=int, help="CSV: lines above the header."),
    click.option("--header/--no-header", default=None, help="CSV: whether columns are named."),
    click.option("--units-rows", type=int, help="CSV: lines to pass over under the header."),
]
_STORE = [
    click.option("--array", help="The array to use, in a group that holds several."),
    click.option("--feature-dim", help="The dimension that holds the features, or several."),
    click.option("--nodata", type=float, help="A value that means missing."),
    click.option("--missing", help="error, or skip to give rows with NaN the label -1."),
    click.option("--absent-chunks", help="error, or fill to read them as the fill value."),
]


def table_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_TABLE):
        command = option(command)
    return command


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    command = table_options(command)
    for option in reversed(_STORE):
        command = option(command)
    return command


def as_settings(flags: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in flags.items() if value is not None}
    for key in {"columns", "carry", "feature_dim", "null_values"} & set(settings):
        settings[key] = [name.strip() for name in settings[key].split(",")]
    if names := settings.get("feature_dim"):
        dims = [int(name) if name.removeprefix("-").isdecimal() else name for name in names]
        settings["feature_dim"] = dims if dims[1:] else dims[0]
    return settings
