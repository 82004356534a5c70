"""Encodes responses as strict JSON, for the server, the exported report and the `--json` option."""

import base64
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class EncodedJson:
    """A whole response that is already encoded. `encode_json` returns its text unchanged."""

    text: str


def encode_json(value: Any) -> str:
    """Encode `value` as compact JSON.

    NaN and inf become null. NumPy arrays use Plotly's binary form, which preserves them and is much faster.
    """
    if isinstance(value, EncodedJson):
        return value.text
    try:
        return _encode_finite(value)
    except ValueError:
        return _encode_finite(replace_non_finite(value))


def replace_non_finite(value: Any) -> Any:
    """Return `value` with NaN and inf replaced by None in all nested dicts, lists and tuples."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float | np.floating) and not math.isfinite(value) else value


def _encode_finite(value: Any) -> str:
    return json.dumps(value, allow_nan=False, separators=(",", ":"), default=_convert_numpy_value)


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"An object of type {type(value).__name__} is not JSON serializable.")
    dtype = _select_dtype(value)
    data = value.astype(f"<{dtype}", copy=False).tobytes()
    return {"dtype": dtype, "bdata": base64.b64encode(data).decode(), "shape": value.shape}


def _select_dtype(values: np.ndarray) -> str:
    """Return "i4" or "f4" if the rounding error is too small to be visible on a chart, and otherwise "f8"."""
    if values.dtype.kind != "f":
        return "i4" if np.abs(values.astype(np.int64)).max(initial=0) < 2**31 else "f8"
    with np.errstate(over="ignore"):
        if values.dtype.itemsize <= 4 or (values.astype(np.float32) == values).all():
            return "f4"
        finite_values = values[np.isfinite(values)]
        if not finite_values.size:
            return "f4"
        errors = np.abs(finite_values.astype(np.float32) - finite_values)
        fits_float32 = (errors <= 1e-7 * np.abs(finite_values)).all() and errors.max() <= 1e-4 * np.ptp(finite_values)
    return "f4" if fits_float32 else "f8"
