"""Open training data in any supported format."""

from pathlib import Path

from haibal_gui.core.errors import FileError
from haibal_gui.runtime.training.data.archives import read_archive
from haibal_gui.runtime.training.data.dataset import Dataset
from haibal_gui.runtime.training.data.images import read_image_directory
from haibal_gui.runtime.training.data.tables import read_table
from haibal_gui.serialization.arrays.array_file import translate_read_errors
from haibal_gui.serialization.arrays.signatures import is_hdf5, is_npy, is_safetensors, is_zip


def open_dataset(path: Path) -> Dataset:
    """Open an .npz file, a table with a header, or a directory of images by class."""
    with translate_read_errors(path):
        if path.is_dir():
            return read_image_directory(path)
        with path.open("rb") as stream:
            head = stream.read(4096)
        if not any(matches(head) for matches in (is_zip, is_npy, is_hdf5, is_safetensors)):
            return read_table(path)
        if is_zip(head) and (dataset := read_archive(path)).columns:
            return dataset
    raise FileError(
        f"{path} is not an .npz file with inputs and targets. Save it with numpy.savez, or as CSV."
    )
