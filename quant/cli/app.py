"""The `quantplan` command."""

import logging
import os
import pkgutil
import sys
import warnings
from importlib import import_module

import typer

from analyzer import QuantplanError

from . import commands
from .console import error
from .guard import GuardedCommand
from .results import reporting

BAD_INPUT = 2
_ORDER = ["plan", "explain", "diff", "draw", "report", "quantize", "apply", "evaluate", "tune", "export", "check"]


def build() -> typer.Typer:
    app = typer.Typer(
        help="Plan a PyTorch model's quantization from its data flow, then apply, measure and draw the plan.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in sorted((module.name for module in pkgutil.iter_modules(commands.__path__)), key=_ORDER.index):
        app.command(name, cls=GuardedCommand)(reporting(import_module(f".{name}", commands.__name__).command))
    return app


def run(arguments: list[str]) -> int:
    """Runs one command, and returns its exit status."""
    try:
        build()(arguments, prog_name="quantplan")
    except QuantplanError as fault:
        error(str(fault))
        return BAD_INPUT
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def main() -> None:
    # Other libraries' notices are of no use to someone who did not call those libraries.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # torch then asks Linux for huge pages. With small ones, filling a new large tensor takes five times as long.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    sys.exit(run(sys.argv[1:]))
