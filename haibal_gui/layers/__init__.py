"""The built-in layers, grouped by category. Importing this package fills `LAYER_REGISTRY`."""

import importlib
import pkgutil

from haibal_gui.core.layer.base import LAYER_REGISTRY

__all__ = ["CATEGORIES", "LAYER_REGISTRY"]

# In palette order.
CATEGORIES = (
    "Model",
    "Core",
    "Attention",
    "Convolution",
    "Recurrent",
    "Normalization",
    "Pooling",
    "Reshaping",
    "Merging",
    "Activation",
    "Regularization",
    "Arithmetic",
    "Subnets",
    "Annotation",
)

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
