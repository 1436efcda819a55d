"""Each private name of another library still behaves as jaxsel assumes."""

import ast
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from formulaic import transforms
from numpy.testing import assert_allclose

from jaxsel._runtime import compat

DISTRIBUTED_SCRIPT = """
import sys, jax
from jaxsel._runtime import compat
assert not compat.is_jax_initialized() and compat.get_distributed_client() is None
address = sys.argv[1]
jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address, cluster_detection_method="deactivate")
client = compat.get_distributed_client()
client.key_value_set("directory/key", "value")
client.wait_at_barrier("barrier", 60_000)
assert client.key_value_dir_get("directory") == [("directory/key", "value")]
jax.devices()
assert compat.is_jax_initialized()
"""


def test_initialization_flag_and_distributed_client():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-c", DISTRIBUTED_SCRIPT, address]
    process = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stderr


def test_jax_settings_include_thread_local_values():
    for is_enabled in (False, True):
        with jax.enable_x64(is_enabled):
            assert compat.get_jax_settings()["jax_enable_x64"] is is_enabled


def test_backend_description_is_deterministic():
    device = jax.devices()[0]
    platform, version, fingerprint = compat.describe_backend(device)
    assert platform and version and fingerprint
    assert compat.describe_backend(device) == (platform, version, fingerprint)


def test_program_serialization_round_trip():
    program = jax.jit(lambda values: {"total": values.sum()}).lower(np.ones(3, np.float32)).compile()
    serialized = pickle.loads(pickle.dumps(compat.serialize_program(program)))
    assert compat.deserialize_program(serialized, jax.devices()[0])(np.ones(3, np.float32)) == {"total": 3}


def test_equinox_sentinel_is_detected_and_restored_by_unflattening():
    class Scale(eqx.Module):
        factor: float

    sentinels = []

    class Collector(pickle.Pickler):
        def reducer_override(self, value):
            if compat.is_equinox_sentinel(value):
                sentinels.append(value)
            return (str, ()) if value is Scale else NotImplemented

    with open(os.devnull, "wb") as stream:
        Collector(stream).dump(jax.tree.structure(Scale(1.0)))
    (sentinel,) = sentinels
    assert jax.tree.unflatten(jax.tree.structure(sentinel), ()) is sentinel


def test_stateful_transform_reuses_fitted_parameters():
    state = {}
    assert_allclose(compat.call_stateful_transform(transforms.scale, state, np.array([1.0, 3.0]), scale=False), [-1, 1])
    assert_allclose(compat.call_stateful_transform(transforms.scale, state, np.array([5.0]), scale=False), [3])


def test_read_stata_overrides_encoding_and_maps_labels_to_columns(tmp_path):
    path = tmp_path / "table.dta"
    data = pd.DataFrame({"city": ["QQQQ"], "vote": [1.0]})
    pyreadstat.write_dta(data, str(path), variable_value_labels={"vote": {1: "Yes"}})
    path.write_bytes(path.read_bytes().replace(b"QQQQ", "Łódź".encode("cp1250")))
    table, labels = compat.read_stata(path, "cp1250", convert_missing=False)
    assert (table.city.tolist(), labels) == (["Łódź"], {"vote": {1: "Yes"}})


def test_sample_weight_is_broadcast_and_validated():
    assert_allclose(compat.validate_sample_weight(2, np.ones((3, 1))), [2, 2, 2])
    with pytest.raises(ValueError, match="Negative"):
        compat.validate_sample_weight([1, -1, 1], np.ones((3, 1)))


def list_imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_compat_imports_only_the_standard_library_at_module_level():
    imports = list_imports(ast.parse(Path(compat.__file__).read_text()).body)
    assert {name.partition(".")[0] for name in imports} <= sys.stdlib_module_names
