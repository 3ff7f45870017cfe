"""Arrays that change what a weight means: quantization, reparametrization, adapters and the like.

None of them is applied, so a layer that has one is rejected. Only names and dtypes are examined.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

from haibal_gui.core.layer.weight_layouts import LayoutArray

if TYPE_CHECKING:
    from haibal_gui.serialization.arrays import ArrayEntry

_QUANTIZED_DTYPE = re.compile(r"u?int(8|16)|float[468]_\w+")
# Buffers that never affect a layer's output, and BERT's normalization after the residual sum,
# which is stored inside its attention module. Early T5 files have a position bias for
# cross-attention that was never applied.
_IGNORED_KEY = re.compile(
    r"(^|[./])(num_batches_tracked|masked_bias|causal_mask|tril|position_ids|token_type_ids"
    r"|inv_freq|total_ops|total_params|output\.LayerNorm\.\w+"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
)
_QUANTIZATION_PATTERN = r"scales?|scale_inv|scale_2|zero_point|absmax|quant_map|quant_state"
_WEIGHT_SUFFIX = re.compile(rf"[._](({_QUANTIZATION_PATTERN})\b|mask$)")
_MODULE_MEMBER = re.compile(
    rf"({_QUANTIZATION_PATTERN}|SCB|input_scale|parametrizations)\b|lora[._]|(weight|kernel|bias)_"
)
_REPARAMETRIZED_KEY = re.compile(r"(^|\.)parametrizations\.|(^|\.)weight\w*_(orig|raw)$")
_PEFT_BASE_MODULE = "base_layer."
_RNN_LEVEL = re.compile(r"_(l\d+)(?=_|$)")


def get_rnn_level(key: str) -> str | None:
    """Return the layer of a stacked RNN that `key` belongs to, such as "l1"."""
    level = _RNN_LEVEL.search(key.rpartition(".")[2])
    return level[1] if level else None


def is_wrapped_weight(key: str) -> bool:
    """Return whether `key` is a weight that a reparametrization or an adapter has renamed."""
    return bool(_REPARAMETRIZED_KEY.search(key)) or f".{key}".endswith(
        (".weight_v", f".{_PEFT_BASE_MODULE}weight")
    )


class CompanionIndex:
    """Finds the arrays of one file that accompany the arrays that a layer reads."""

    def __init__(self, entries: Mapping[str, ArrayEntry]) -> None:
        self._entries = entries

    def describe_unsupported(self, key: str, slot: LayoutArray) -> str | None:
        """Return why the array `key` is not the values of `slot`, or None if it is."""
        dtype = self._entries[key].dtype
        # The "value" of a Constant is data, such as a mask, and may be stored in any dtype.
        if _QUANTIZED_DTYPE.fullmatch(dtype) and slot.weights != ("value",):
            return f"{key} has the quantized dtype {dtype}"
        normalized = key.endswith(("_g", "_v")) and all(key[:-1] + x in self._entries for x in "gv")
        pruned = key.endswith("_mask") and key.removesuffix("mask") + "orig" in self._entries
        if normalized or pruned or _REPARAMETRIZED_KEY.search(key):
            return f"{key} is the input of a reparametrization, not the weight"
        return None

    def find_for_prefix(self, prefix: str, read_keys: Collection[str]) -> list[str]:
        """Return the arrays, other than `read_keys`, of the layer that is stored under `prefix`.

        They may include the arrays of another layer that is nested under `prefix`.
        """
        if prefix in self._entries and prefix.rpartition(".")[2] != "weight":
            return self.find_for_key(prefix)
        prefix = prefix.removesuffix("weight") if prefix in self._entries else prefix
        prefix = prefix.removesuffix(_PEFT_BASE_MODULE)
        levels = {None, *map(get_rnn_level, read_keys)}
        positional = f"{prefix}0" in read_keys
        return [
            key
            for key in self._iter_keys(prefix)
            if key not in read_keys
            and not self.is_ignored(key)
            and (len(levels) == 1 or get_rnn_level(key) in levels)
            # Positional arrays are counted by the binding's caller, which allows for tied weights.
            and not (positional and key.removeprefix(prefix).isdecimal())
            # The empty prefix covers the whole file, so only known names count there.
            and (prefix or _MODULE_MEMBER.match(key))
        ]

    def find_for_key(self, key: str) -> list[str]:
        """Return the scales, masks and adapters of the single array `key`."""
        companions = [k for k in self._iter_keys(key) if _WEIGHT_SUFFIX.match(k, len(key))]
        if key.rpartition(".")[2] == "weight":
            module = key.removesuffix("weight").removesuffix(_PEFT_BASE_MODULE)
            companions += self._iter_keys(f"{module}lora_")
        return companions

    def find_reparametrized(self, element_count: int) -> str | None:
        """Return the first reparametrized weight that has `element_count` elements."""
        return self._reparametrized_keys.get(element_count)

    @cached_property
    def _reparametrized_keys(self) -> dict[int, str]:
        return {
            prod(entry.shape): key
            for key, entry in reversed(list(self._entries.items()))
            if is_wrapped_weight(key)
        }

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self._entries)

    def _iter_keys(self, prefix: str) -> Iterator[str]:
        keys = self._sorted_keys
        for index in range(bisect_left(keys, prefix), len(keys)):
            if not keys[index].startswith(prefix):
                return
            yield keys[index]

    def is_ignored(self, key: str) -> bool:
        """Return whether `key` is a buffer that cannot affect the output of its layer."""
        shape = self._entries[key].shape
        # GPT-2 calls its causal mask `bias`.
        is_causal_mask = key.endswith("bias") and len(shape) == 4 and shape[:2] == (1, 1)
        return is_causal_mask or bool(_IGNORED_KEY.search(key))
