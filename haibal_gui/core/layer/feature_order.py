"""The order of flattened features, which differs between Keras and PyTorch.

Keras flattens an image position by position (channels last). PyTorch flattens it channel by
channel. Weights that index those features must be permuted when they are ported.
"""

from collections.abc import Sequence
from enum import Enum, auto
from math import prod

from haibal_gui.core.layer.params import EnumParam
from haibal_gui.core.tensors import Permutation, WeightOrder

ORDER_PARAM = "pytorch_order"
CHANNELS_FIRST, AS_DRAWN = "channels_first", "as_drawn"


class FeatureOrder(Enum):
    """How a layer responds to a permutation of its input's last axis."""

    # The output is permuted identically. `map_pytorch_weights` permutes any per-feature weights.
    PRESERVES = auto()
    # The layer acts on other axes: like PRESERVES if its shape rule forwards the last axis.
    FORWARDS = auto()
    # The output is unaffected. `map_pytorch_weights` permutes any weights that index the features.
    CONSUMES = auto()
    # The layer joins its inputs along `axis`.
    CONCATENATES = auto()
    # The layer joins or splits trailing axes, which is where permutations start and end.
    REGROUPS = auto()
    # The output depends on the order, and permuting weights cannot compensate.
    DEPENDS = auto()


UNPERMUTED = WeightOrder()


def get_permutation(image_sizes: Sequence[int]) -> Permutation:
    """Return the permutation of a flattened channels-last image with `image_sizes`."""
    segment = (prod(image_sizes[:-1]), prod(image_sizes[-1:]))
    return (segment,) if min(segment) > 1 else ()


def create_order_param() -> EnumParam:
    """Return the `pytorch_order` parameter, which overrides the inferred channel position."""
    return EnumParam(
        "Whether PyTorch weights expect the channel axis first, or the axes as drawn. If unset, it "
        "is inferred from convolution and pooling layers.",
        (CHANNELS_FIRST, AS_DRAWN),
        default=None,
        is_advanced=True,
        keras_argument="absent",
    )
