"""From errors and signals to one message and an exit code."""

import functools
import inspect
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import click

from pipeline.cli.logs import showing_logs
from pipeline.errors import Terminated, describe


def _terminate(*_: object) -> None:
    raise Terminated("Stopped by SIGTERM.")


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--verbose` and exit codes, and the `screen` if it has that parameter."""
    wants_screen = "screen" in inspect.signature(command).parameters

    @click.option("--verbose", "-v", is_flag=True, help="Show more, and tracebacks.")
    @functools.wraps(command)
    def wrapper(verbose: bool, **options: Any) -> None:
        before = signal.signal(signal.SIGTERM, _terminate)
        try:
            with showing_logs(verbose, options.get("quiet", False)) as screen:
                command(**options, **({"screen": screen} if wants_screen else {}))
        except (click.ClickException, SystemExit, BrokenPipeError):
            raise
        except BaseException as error:
            if verbose:
                traceback.print_exc()
            code, message = describe(error)
            click.echo(f"Error: {message}", err=True)
            sys.exit(code)
        finally:
            signal.signal(signal.SIGTERM, before)

    return wrapper
