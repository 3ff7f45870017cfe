"""Read a directory that has one subdirectory of images for each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from haibal_gui.core.errors import FileError
from haibal_gui.runtime.training.data.dataset import Column, Dataset
from haibal_gui.serialization.arrays.array_file import Array, Shape, translate_read_errors

_EXTENSIONS = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageSamples:
    """Image files, decoded on access to uint8 arrays of `sample_shape`."""

    paths: Sequence[Path]
    sample_shape: Shape  # Height, width and channel count.
    is_channels_first: bool = False

    @property
    def shape(self) -> Shape:
        height, width, channel_count = self.sample_shape
        sizes = (channel_count, height, width) if self.is_channels_first else self.sample_shape
        return (len(self.paths), *sizes)

    def __getitem__(self, rows: Array) -> Array:
        batch = np.stack([self._decode_image(self.paths[row]) for row in rows])
        return np.moveaxis(batch, -1, 1) if self.is_channels_first else batch

    def fit_shape(self, sizes: Sequence[int | None]) -> "ImageSamples":
        """Return these images converted to an Input's `sizes`, where None is a symbolic size."""
        sizes = [*sizes, 1] if len(sizes) == 2 else sizes
        if len(sizes) != 3:
            return self
        is_channels_first = sizes[2] not in _MODES and sizes[0] in _MODES
        sizes = [*sizes[1:], sizes[0]] if is_channels_first else sizes
        shape = tuple(size or own for size, own in zip(sizes, self.sample_shape, strict=True))
        return ImageSamples(self.paths, shape, is_channels_first) if shape[2] in _MODES else self

    def _decode_image(self, path: Path) -> Array:
        height, width, channel_count = self.sample_shape
        image = _load_image(path).convert(_MODES[channel_count])
        resized = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(resized).reshape(self.sample_shape)


def _load_image(path: Path) -> Image.Image:
    with translate_read_errors(path), Image.open(path, formats=_FORMATS) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # Pillow's conversion would clip at 255.
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image


def read_image_directory(directory: Path) -> Dataset:
    paths = [
        path
        for path in sorted(directory.glob("*/**/*"))
        if path.suffix.lower() in _EXTENSIONS
        and not any(
            part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts
        )
    ]
    if not paths:
        raise FileError(
            f"{directory} has no subdirectory with images. Use one subdirectory for each class."
        )
    labels, indices = np.unique(
        [path.relative_to(directory).parts[0] for path in paths], return_inverse=True
    )
    if {"train"} < {label.lower() for label in labels} <= {"train", "test", "val", "validation"}:
        raise FileError(f"{directory} contains splits, not classes. Choose one of its directories.")
    first = _load_image(paths[0])
    channel_count = 1 if first.mode in ("1", "L", "LA") else 3
    images = ImageSamples(paths, (first.height, first.width, channel_count))
    return Dataset(
        directory, {"image": Column(images), "label": Column(indices, tuple(map(str, labels)))}
    )
