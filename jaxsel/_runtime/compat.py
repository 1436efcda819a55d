"""Every use of another library's private or undocumented Python names.

Each function imports what it needs when it is called, so the removal of a name breaks only the feature that its
docstring states. Importing this module imports no third-party package. XLA's compiler options are in `compiler.py`.
"""

import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any


def is_jax_initialized() -> bool:
    """Whether JAX has created its backends, and so its threads. Used to detect an unsafe fork."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized()


def get_distributed_client() -> Any:
    """Return the coordination service's client, or None before `jax.distributed.initialize`. Used by `--distributed`.

    JAX has no public way to signal a process that is not waiting in a collective. The methods in use are
    `key_value_set`, `key_value_dir_get` and `wait_at_barrier`.
    """
    from jax._src.distributed import global_state

    return global_state.client


def get_jax_settings() -> dict[str, Any]:
    """Return the value of every JAX configuration option. Used by the compile cache."""
    import jax

    return jax.config.values


def describe_backend(device: Any) -> tuple[str, str, int]:
    """Return the platform, runtime version and topology fingerprint of `device`. Used by the compile cache."""
    from jaxlib.xla_client import get_topology_for_devices

    client = device.client
    return client.platform, client.platform_version, get_topology_for_devices(client.devices()).fingerprint()


def serialize_program(program: Any) -> tuple[bytes, Any, Any, list[int]]:
    """Return a compiled program's code, input and output tree structures and device ids. Used by the compile cache."""
    from jax.experimental.serialize_executable import serialize

    code, input_tree, output_tree = serialize(program)
    return code, input_tree, output_tree, [device.id for device in program.runtime_executable().local_devices()]


def deserialize_program(serialized: tuple[bytes, Any, Any, Collection[int]], device: Any) -> Any:
    """Load the result of `serialize_program` onto the backend of `device`. Used by the compile cache."""
    from jax.experimental.serialize_executable import deserialize_and_load

    code, input_tree, output_tree, device_ids = serialized
    # Device ids are unique only within a client, and `device` need not belong to JAX's default client.
    devices = [other for other in device.client.devices() if other.id in device_ids]
    return deserialize_and_load(code, input_tree, output_tree, device.client, devices)


def is_equinox_sentinel(value: Any) -> bool:
    """Whether `value` is the singleton that marks an absent field in a module's tree structure.

    Equinox compares it by identity, so an unpickled copy would not match. Used by the compile cache.
    """
    return type(value).__name__ == "_Missing" and type(value).__module__.startswith("equinox")


def call_stateful_transform(transform: Callable[..., Any], state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Call a formulaic transform, which stores its fitted parameters in `state`. Used by `scale`, `poly` and `cr`."""
    return transform(*args, _state=state, **kwargs)


def read_stata(path: Path, encoding: str | None, convert_missing: bool) -> tuple[Any, dict[str, Mapping[Any, str]]]:
    """Read a .dta file. pandas has no public way to override its encoding, or to map columns to sets of labels.

    Args:
        path: The file.
        encoding: Overrides the encoding that the file's version implies.
        convert_missing: Whether missing values are `StataMissingValue` objects instead of NaN.

    Returns:
        A DataFrame of the stored codes, and the label of each code for each column that has labels.
    """
    from pandas.io.stata import StataReader

    class Reader(StataReader):
        def _set_encoding(self) -> None:
            super()._set_encoding()
            self._encoding: str = encoding or self._encoding

    with Reader(path, convert_categoricals=False) as reader:
        table = reader.read(convert_missing=convert_missing)
        label_sets = reader.value_labels()
        set_names = zip(reader.variable_labels(), reader._lbllist, strict=True)
        return table, {column: label_sets[name] for column, name in set_names if name in label_sets}


def validate_sample_weight(sample_weight: Any, x: Any) -> Any:
    """Return one non-negative weight for each row of `x`, or raise scikit-learn's error. Used by `jaxsel.sklearn`."""
    from sklearn.utils.validation import _check_sample_weight

    return _check_sample_weight(sample_weight, x, ensure_non_negative=True)
