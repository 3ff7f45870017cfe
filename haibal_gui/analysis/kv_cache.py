"""The memory of the keys and values that a decoder keeps while it generates."""

from collections import Counter

from haibal_gui.analysis.costs import WEIGHT_DTYPE
from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.errors import EditError
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.core.text_format import format_list

KV_CACHE_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8": 1, "int8": 1}
DEFAULT_LENGTH = 4096

# The elements that are cached for one token, by sliding window. None is an unlimited window.
CacheElements = Counter[int | None]


def count_cache_elements(graph_analysis: GraphAnalysis) -> CacheElements:
    """Sum the cache elements of each causal attention layer, in every repeat of every subnet."""
    elements = CacheElements()
    for result, node_count in Counter(graph_analysis.results.values()).items():
        for inner, repeat_count in Counter(result.subnet_analyses).items():
            for window, count in count_cache_elements(inner).items():
                elements[window] += count * repeat_count * node_count
        if result.outputs and result.weights:
            layer = result.config.bind_inputs(result.inputs)
            if layer_count := get_static_value(layer.count_kv_cache_elements()):
                layer_window = result.config.values.get("sliding_window")
                elements[layer_window and get_static_value(layer_window)] += (
                    layer_count * node_count
                )
    return elements


def compute_cache_bytes(elements: CacheElements, batch: int, length: int, dtype: str) -> int:
    """Return the cache size for `batch` sequences of `length` tokens, stored as `dtype`."""
    for name, value in (("batch", batch), ("length", length)):
        if type(value) is not int or value < 1:
            raise EditError(f"{name} is {value!r:.40}, but it must be an integer of at least 1.")
    if dtype not in KV_CACHE_DTYPE_BYTES:
        raise EditError(f"dtype is {dtype!r:.40}. Use {format_list(KV_CACHE_DTYPE_BYTES, 'or')}.")
    element_count = sum(count * min(length, window or length) for window, count in elements.items())
    return batch * element_count * KV_CACHE_DTYPE_BYTES[dtype]


def get_default_cache_dtype(graph_analysis: GraphAnalysis) -> str:
    """Return the data type of the diagram's weights, if a cache can have it, or else float32."""
    dtype = str(graph_analysis.context.diagram.metadata.extra.get(WEIGHT_DTYPE))
    return dtype if dtype in KV_CACHE_DTYPE_BYTES else "float32"
