"""Conversion to JSON-compatible builtin types. Stored checkpoint digests depend on its output."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._io.write import flatten_index


def to_json_compatible(value: Any) -> Any:
    """Convert `value` to builtin types. A table becomes a list of rows, and a non-finite number becomes None."""
    if isinstance(value, pd.DataFrame):
        return to_json_compatible(flatten_index(value).to_dict("records"))
    if isinstance(value, Mapping | pd.Series):
        return {str(key): to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_compatible(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return to_json_compatible(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    return value if isinstance(value, str | int) else str(value)
