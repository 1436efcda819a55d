"""The command line. JAX and pandas are imported only when the arguments name a command."""

import gc
import sys

from jaxsel._core.errors import InputError
from jaxsel.cli.application import build_application

_GC_ALLOCATION_THRESHOLD = 200_000


def main() -> None:
    """Run the command in `sys.argv`, and exit. Invalid input exits with status 2."""
    # Tracing allocates many long-lived objects and few cycles, so frequent collections would free little memory.
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    # Importing the libraries allocates many objects and no garbage.
    gc.disable()
    try:
        application = build_application(sys.argv[1:])
    finally:
        gc.freeze()
        gc.enable()
    try:
        application(prog_name="jaxsel")
    except InputError as error:
        print(f"jaxsel: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        # Without this, interpreter shutdown spends 0.1 s searching the libraries' objects for cycles.
        gc.freeze()
