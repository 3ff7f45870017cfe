"""Write the weights that a run starts from, with Normalization layers adapted to the data."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.porting.export_marker import MARKER_KEY
from haibal_gui.analysis.porting.unfolded_graph import UnfoldedGraph
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.codegen.torch.parameters import get_state_dict_mapping
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.layers.normalization.non_trainable import Normalization
from haibal_gui.runtime.inference.runner import Probe
from haibal_gui.runtime.training.batches import iter_batch_results
from haibal_gui.runtime.training.data.dataset import iter_row_chunks
from haibal_gui.runtime.training.fields import Field
from haibal_gui.serialization.arrays import write_arrays
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.weights.conversion import compute_slot_values
from haibal_gui.weights.initializers import initialize_weight
from haibal_gui.weights.matching.key_names import generate_export_prefixes
from haibal_gui.weights.store import WeightStore


class InitialWeights:
    """The state dict of the model of `analysis`, whose layers have the key prefixes `keys`.

    A weight that `store` does not define is sampled from its initializer with `seed`.
    """

    def __init__(
        self, analysis: Analysis, store: WeightStore, keys: Mapping[NodePath, str], seed: int
    ) -> None:
        self._analysis, self._store, self._seed = analysis, store, seed
        self._graph = UnfoldedGraph(analysis.top)
        owned = {(path, weight.name) for path, _, weight in iter_owned_weights(analysis.top)}
        paths = dict.fromkeys(path for path, _, _ in iter_owned_weights(analysis.top))
        # A layer that leads to no output is not in the script, but a checkpoint must cover it.
        self._keys = generate_export_prefixes(paths) | dict(keys)
        self._arrays: dict[str, Array] = {}
        for path in paths:
            result, order = self._graph.layers[path].result, store.feature_orders.get_order(path)
            for slot in get_state_dict_mapping(result, order).arrays.values():
                if (path, slot.weights[0]) in owned:
                    values = compute_slot_values(slot, partial(self._read_weight, path))
                    self._arrays[self._keys[path] + slot.name] = values

    def write_file(self, path: Path) -> None:
        write_arrays(path, self._arrays, metadata={MARKER_KEY: "true"})

    def adapt_normalization(
        self, inputs: Mapping[str, Field], rows: Array, path: Path, progress: ProgressCallback
    ) -> None:
        """Give each Normalization that has no statistics those of `rows`. `path` is overwritten."""
        graph = self._graph
        layers = {
            layer_path: layer
            for layer_path in self._keys
            if isinstance(layer := graph.bind_layer(layer_path), Normalization)
            and not layer.invert
            and self._has_no_statistics(layer_path)
        }

        def count_ancestors(layer_path: NodePath) -> int:
            return len(graph.find_reachable([layer_path], lambda _: False, upstream=True))

        for layer_path in sorted(layers, key=count_ancestors):
            source = graph.get_operands(layer_path)[0].source
            if len(source.path) == 1 and (item := inputs.get(str(source.path[0]))):
                chunks = iter_row_chunks(len(rows), item.sample_shape)
                batches = (item.read_rows(rows[chunk]) for chunk in chunks)
            else:
                self.write_file(path)
                outputs = graph.layers[source.path].result.config.outputs
                probe = Probe(source.path, outputs[source.output_index])
                runs = iter_batch_results(self._analysis, inputs, rows, path, progress, [probe])
                batches = (run.probed[probe] for _, run in runs)
            layer = layers[layer_path]
            axes = [axis - layer.input.rank for axis in layer.get_weight_axes()]
            for name, values in _compute_moments(batches, axes).items():
                self._arrays[self._keys[layer_path] + name] = np.asarray(values, np.float32)

    def _has_no_statistics(self, path: NodePath) -> bool:
        mean, variance = (self._arrays.get(self._keys[path] + x) for x in ("mean", "variance"))
        return mean is not None and not mean.any() and bool(np.all(variance == 1))

    def _read_weight(self, path: NodePath, name: str) -> Array:
        if self._store.is_defined(path, name):
            return self._store.read_weight(path, name)
        result = self._graph.layers[path].result
        weight = next(weight for weight in result.weights if weight.name == name)
        input_axes = result.config.bind_inputs(result.inputs).get_fan_in_axes(name)
        try:
            return initialize_weight(
                weight, weight.initializer, (self._seed, *path, name), input_axes
            )
        except ValueError as error:
            raise DiagramError(f"{format_path(path)}, {name}: {error}") from error


def _compute_moments(batches: Iterable[Array], kept_axes: list[int]) -> dict[str, Array]:
    """Return Normalization's weights, by Chan's parallel algorithm. `kept_axes` are negative."""
    count, mean, squares = 0, np.zeros(()), np.zeros(())
    for batch in batches:
        axes = tuple(axis for axis in range(-batch.ndim, 0) if axis not in kept_axes)
        batch_mean = batch.mean(axes, np.float64)
        batch_count = batch.size // batch_mean.size
        delta, total = batch_mean - mean, count + batch_count
        squares = squares + batch.var(axes, np.float64) * batch_count
        squares = squares + delta**2 * count * batch_count / total
        mean, count = mean + delta * batch_count / total, total
    # With a variance of 0, any other value of a constant feature would be scaled by 1e7.
    variance = np.where(squares > 1e-20 * count * mean**2, squares / count, 1)
    return {"mean": mean, "variance": variance, "count": np.array(count)}
