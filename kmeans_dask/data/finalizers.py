"""Removing files with their owner. A forked child shares them, and must leave them alone."""

import os
import weakref
from collections.abc import Callable
from typing import Any


def finalize_here(
    owner: object, function: Callable[..., Any], *arguments: Any
) -> Callable[[], Any]:
    """As `weakref.finalize`, but the function runs only in this process."""
    return weakref.finalize(owner, _call_in, os.getpid(), function, *arguments)


def _call_in(process: int, function: Callable[..., Any], *arguments: Any) -> None:
    if os.getpid() == process:
        function(*arguments)
