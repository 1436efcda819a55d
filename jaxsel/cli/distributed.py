"""Initialization of a multi-process run, and propagation of input errors between its processes."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

from jaxsel._core.errors import InputError
from jaxsel._runtime.compat import get_distributed_client

_ERROR_KEY = "jaxsel/input_error"
_POLL_SECONDS = 0.2
_ERROR_BARRIER_TIMEOUT_MS = 10_000
_FINAL_BARRIER_TIMEOUT_MS = 24 * 3600 * 1000


def _validate_address(name: str, address: str | None) -> None:
    match = re.fullmatch(r"\S+:([0-9]{1,5})", address or "")
    if address is not None and not (match and 0 < int(match[1]) < 2**16):
        raise InputError(f"{name} must be HOST:PORT with a port from 1 to 65535, such as node0:8476, not {address!r}.")


def initialize_distributed(coordinator: str | None, process_count: int | None, process_id: int | None) -> int:
    """Connect to the other processes. If all arguments are None, JAX detects them from Slurm, Open MPI or a TPU pod.

    Args:
        coordinator: HOST:PORT of process 0.
        process_count: The number of processes.
        process_id: The index of this process.

    Returns:
        The index of this process, from 0.
    """
    is_provided = [value is not None for value in (coordinator, process_count, process_id)]
    if any(is_provided) and not all(is_provided):
        raise InputError("Give --coordinator, --processes and --process-id together, or --distributed alone.")
    if coordinator is None:
        _validate_address("JAX_COORDINATOR_ADDRESS", os.environ.get("JAX_COORDINATOR_ADDRESS"))
    _validate_address("--coordinator", coordinator)
    # CPU collectives print to file descriptor 1, so it is redirected to stderr and only the result reaches stdout.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, buffering=1)
    os.dup2(2, 1)
    # Bind the coordinator to the provided address, and not to every interface.
    manual_options = (
        {"coordinator_bind_address": coordinator, "cluster_detection_method": "deactivate"} if all(is_provided) else {}
    )
    # The preemption service handles SIGTERM without exiting, so a scheduler could not cancel the run.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, process_count, process_id, **manual_options)  # type: ignore[arg-type]
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other hosts: {error} Give --coordinator, --processes and --process-id. "
            "Under Open MPI 5, --distributed needs jaxsel's 'mpi' extra: pip install mpi4py"
        ) from error
    return jax.process_index()


def _exit_on_input_error(client: Any, is_primary_process: bool, finished: threading.Event) -> None:
    """Poll for an InputError from any process, and exit from this thread: the main thread may be in a collective."""
    while not finished.wait(_POLL_SECONDS):
        if errors := client.key_value_dir_get(_ERROR_KEY):
            print(f"jaxsel: {min(errors)[1]}", file=sys.stderr, flush=True)
            with suppress(RuntimeError):
                client.wait_at_barrier("jaxsel/error_reported", _ERROR_BARRIER_TIMEOUT_MS)
            # Process 0 hosts the coordinator. It exits last, so that no other process reports a lost connection.
            time.sleep(_POLL_SECONDS * is_primary_process)
            os._exit(2)


@contextmanager
def distributed_context(coordinator: str | None, process_count: int | None, process_id: int | None) -> Iterator[bool]:
    """Call `initialize_distributed`, and yield whether this is process 0.

    If any process raises InputError within the context, all print its message and exit with status 2.
    """
    process_index = initialize_distributed(coordinator, process_count, process_id)
    client = get_distributed_client()
    finished = threading.Event()
    polling_thread = threading.Thread(target=_exit_on_input_error, args=(client, process_index == 0, finished))
    polling_thread.start()
    try:
        yield process_index == 0
        client.wait_at_barrier("jaxsel/finished", _FINAL_BARRIER_TIMEOUT_MS)
    except InputError as error:
        client.key_value_set(f"{_ERROR_KEY}/{process_index:09d}", str(error))
        polling_thread.join()
        raise
    finally:
        finished.set()
        polling_thread.join()
