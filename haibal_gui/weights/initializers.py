"""Keras's initializers: the same distributions and fans, sampled with numpy's generator."""

import hashlib
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haibal_gui.core.tensors import WeightSpec

_ALIASES = {
    "zero": "zeros",
    "one": "ones",
    "uniform": "randomuniform",
    "normal": "randomnormal",
    "identityinitializer": "identity",
    "orthogonalinitializer": "orthogonal",
}
_VARIANCE_SCALING_CONFIGS = {
    f"{family}{name}": {"scale": scale, "mode": mode, "distribution": name}
    for family, scale, mode in (
        ("glorot", 1, "fan_avg"),
        ("he", 2, "fan_in"),
        ("lecun", 1, "fan_in"),
    )
    for name in ("uniform", "normal")
}
# The standard deviation of a standard normal distribution truncated to [-2, 2].
_TRUNCATED_STDDEV = 0.87962566103423978

_thread_state = threading.local()


def initialize_weight(
    weight: WeightSpec, initializer: Any, seed: object, input_axes: Sequence[int] | None = None
) -> NDArray[np.float32]:
    """Return initial values for `weight`. Raise ValueError if `initializer` cannot produce them.

    `input_axes` are the kernel's contracted axes, for kernels with more than one output axis.
    """
    try:
        with np.errstate(over="ignore"):
            return np.asarray(
                _sample_initializer(weight, weight.sizes, initializer, seed, input_axes), "f4"
            )
    except (TypeError, KeyError, AttributeError, IndexError, ArithmeticError) as error:
        raise ValueError("its initializer has settings that Keras does not accept.") from error


def _sample_initializer(
    weight: WeightSpec,
    shape: tuple[int, ...],
    initializer: Any,
    seed: object,
    input_axes: Sequence[int] | None,
) -> Any:
    spec: Any = {"class_name": initializer} if isinstance(initializer, str) else initializer
    config = {key: x for key, x in (spec.get("config") or {}).items() if x is not None}
    name = spec["class_name"].replace("_", "").lower()
    name = _ALIASES.get(name, name)
    if name in ("zeros", "ones", "constant"):
        value = config.get("value", float(name == "ones"))
        value = value["config"]["value"] if isinstance(value, dict) else value
        return np.full(shape, value, np.float32)
    if name == "bypart":
        part_initializers, axis = config["initializers"], weight.parts.axis if weight.parts else 0
        part_shape = (*shape[:axis], shape[axis] // len(part_initializers), *shape[axis + 1 :])
        parts = [
            _sample_initializer(weight, part_shape, x, (seed, index), None)
            for index, x in enumerate(part_initializers)
        ]
        return np.concatenate(parts, axis)
    if name == "identity":
        if len(shape) != 2:
            raise ValueError("identity needs a weight with two axes.")
        return config.get("gain", 1.0) * np.eye(shape[0], shape[1])
    rng = _get_seeded_generator(config.get("seed", seed))
    mean, stddev = config.get("mean", 0.0), config.get("stddev", 0.05)
    match name:
        case "randomuniform":
            return rng.uniform(config.get("minval", -0.05), config.get("maxval", 0.05), shape)
        case "randomnormal":
            return rng.normal(mean, stddev, shape)
        case "truncatednormal":
            return mean + stddev * _sample_truncated_normal(rng, shape)
        case "orthogonal":
            return config.get("gain", 1.0) * _sample_orthogonal(rng, shape)
    if name == "variancescaling" or name in _VARIANCE_SCALING_CONFIGS:
        config = {"input_axes": input_axes, **config, **_VARIANCE_SCALING_CONFIGS.get(name, {})}
        return _sample_variance_scaling(rng, shape, config)
    raise ValueError(f'the initializer "{spec["class_name"]:.60}" is not supported.')


def _get_seeded_generator(seed: object) -> np.random.RandomState:
    """Return this thread's generator, seeded with `seed`.

    RandomState, unlike Generator, has the same stream in every numpy version.
    """
    if not hasattr(_thread_state, "random"):
        # Constructing a generator takes ten times as long as seeding it.
        _thread_state.random = np.random.RandomState()
    rng: np.random.RandomState = _thread_state.random
    rng.seed(np.frombuffer(hashlib.sha256(ascii(seed).encode()).digest(), "<u4"))
    return rng


def _sample_variance_scaling(
    rng: np.random.RandomState, shape: Sequence[int], config: Mapping[str, Any]
) -> Any:
    """Sample as Keras's VarianceScaling does."""
    if config["input_axes"] is not None:
        fan_in = math.prod(shape[axis] for axis in config["input_axes"])
        fan_out = math.prod(shape) // fan_in
    elif len(shape) < 2:
        fan_in = fan_out = math.prod(shape)
    else:
        fan_in, fan_out = (math.prod(shape[:-2]) * size for size in shape[-2:])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    stddev = math.sqrt(config.get("scale", 1.0) / fans[config.get("mode", "fan_in")])
    match config.get("distribution"):
        case "uniform":
            return rng.uniform(-stddev * math.sqrt(3), stddev * math.sqrt(3), shape)
        case "untruncated_normal":
            return rng.normal(0, stddev, shape)
    return stddev / _TRUNCATED_STDDEV * _sample_truncated_normal(rng, shape)


def _sample_truncated_normal(
    rng: np.random.RandomState, shape: Sequence[int]
) -> NDArray[np.float64]:
    """Sample a standard normal distribution, redrawing values outside [-2, 2]."""
    values = rng.standard_normal(math.prod(shape))
    outside = np.flatnonzero(np.abs(values) > 2)
    while outside.size:
        values[outside] = rng.standard_normal(outside.size)
        outside = outside[np.abs(values[outside]) > 2]
    return values.reshape(shape)


def _sample_orthogonal(rng: np.random.RandomState, shape: Sequence[int]) -> Any:
    if len(shape) < 2:
        raise ValueError("orthogonal needs a weight with at least two axes.")
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return (q.T if rows < columns else q).reshape(shape)
