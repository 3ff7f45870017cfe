"""The script of the child process: `python child.py DIRECTORY` reads DIRECTORY/request.json.

It runs in Python environments that lack haibal-gui. A failure is written to DIRECTORY/error.txt.
"""

import importlib.util
import inspect
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

MISSING_PACKAGES_STATUS = 3
REQUIRED_PACKAGES = ("torch", "onnxscript")


def _import_file(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module


def _import_user_file(path: Path) -> ModuleType:
    """Import `path`, as a member of its package if it has one, so that relative imports work."""
    root, names = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, names = root.parent, [root.name, *names]
    sys.path[:0] = [str(root), str(path.parent), str(Path.cwd())]
    sys.argv[:] = [str(path)]
    if len(names) > 1:
        return importlib.import_module(".".join(names))
    return _import_file(path.stem, path)


def _create_example(spec: dict[str, Any]) -> Any:
    import torch

    dtype = getattr(torch, spec["dtype"])
    generator = torch.Generator().manual_seed(len(spec["name"]))
    if dtype.is_floating_point:
        return torch.randn(spec["shape"], generator=generator, dtype=dtype)
    # 0 and 1 are valid in every vocabulary and every mask. Each row has both.
    indexes = torch.arange(torch.Size(spec["shape"]).numel()).reshape(spec["shape"])
    return (indexes % max(spec["shape"][-1], 2) % 3 != 1).to(dtype)


def _export_function(exporter: Any, directory: Path, request: dict[str, Any]) -> None:
    path, name, specs = Path(request["path"]), request["function"], request["inputs"]
    with exporter.report_failure(f"{path.name} cannot be imported."):
        function = getattr(_import_user_file(path), name, None)
    if not callable(function):
        raise exporter.ExportError(f'{path.name} has no function or class "{name}".')
    with exporter.report_failure(f"{name}() failed."):
        result = function if hasattr(function, "_parameters") else function()
    module, args = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not specs:
        if args is None:
            raise exporter.ExportError(
                f"{name}() returns no example inputs. Give each input as NAME=SHAPE, as in "
                "image=batch,3,224,224."
            )
        exporter.export_module(directory, module, args)
        return
    examples = {spec["name"]: _create_example(spec) for spec in specs}
    parameters = inspect.signature(getattr(module, "forward", _export_function)).parameters
    is_named = parameters.keys() >= examples.keys()
    exporter.export_module(
        directory,
        module,
        () if is_named else tuple(examples.values()),
        examples if is_named else {},
        input_names=list(examples),
        dynamic_axes={
            spec["name"]: {int(axis): symbol for axis, symbol in spec["symbols"].items()}
            for spec in specs
        },
    )


def main() -> None:
    directory = Path(sys.argv[1])
    del sys.path[0]  # This directory's modules must not shadow the user's.
    if missing := [name for name in REQUIRED_PACKAGES if not importlib.util.find_spec(name)]:
        (directory / "error.txt").write_text(" and ".join(missing), "utf-8")
        sys.exit(MISSING_PACKAGES_STATUS)
    request = json.loads((directory / "request.json").read_bytes())
    _import_file("haibal_tracing", Path(__file__).with_name("tracing") / "__init__.py")
    exporter = importlib.import_module("haibal_tracing.exporter")
    try:
        if request["function"] is None:
            exporter.export_archive(directory, Path(request["path"]))
        else:
            _export_function(exporter, directory, request)
    except exporter.ExportError as error:
        (directory / "error.txt").write_text(str(error), "utf-8")
        sys.exit(1)


if __name__ == "__main__":
    main()
