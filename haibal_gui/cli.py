"""The `haibal` command."""

import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from haibal_gui import __version__
from haibal_gui.core.errors import DiagramError, EditError, FileError, HaibalError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.io import registry

_PATH_TYPE = click.Path(path_type=Path, readable=False)
# Shell conventions. click uses status 1 for both, which here means diagram errors.
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141


class _CommandGroup(click.Group):
    """A command group that treats any other first argument as a file to edit."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # A misspelt command has no extension and is not a file, so click suggests a correction.
        has_path_syntax = "." in args[0] or "/" in args[0]
        is_file = args[0] not in self.commands and (has_path_syntax or os.path.lexists(args[0]))
        return super().resolve_command(ctx, ["edit", *args] if is_file else args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(_EXIT_INTERRUPTED)


def _parse_size_overrides(
    ctx: click.Context, param: click.Parameter, assignments: Sequence[str]
) -> dict[str, Any]:
    from haibal_gui.core.sizes.parsing import is_symbol_name
    from haibal_gui.core.text_format import from_text

    size_overrides = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        if not is_symbol_name(name) or not value:
            raise click.BadParameter(f'"{assignment}" is not NAME=N, as in batch=32.')
        size_overrides[name] = from_text(value)
    return size_overrides


_set_option = click.option(
    "--set",
    "trial",
    multiple=True,
    metavar="NAME=N",
    callback=_parse_size_overrides,
    help="Set a variable or symbol.",
)
_defaults_option = click.option(
    "--defaults",
    type=click.Choice(["pytorch", "keras"], case_sensitive=False),
    help="Whose defaults PyTorch weights were trained with, for parameters that are unset.",
)


def _write_stdout(text: str, end: str = "\n") -> None:
    try:
        click.echo(text + end, nl=False)
    except OSError as error:
        sys.stdout = io.StringIO()  # Prevents a second failed flush at exit.
        if isinstance(error, BrokenPipeError):
            sys.exit(_EXIT_BROKEN_PIPE)
        raise FileError(f"The output could not be written: {error.strerror}.") from error


def _write_stderr(messages: Sequence[str]) -> None:
    from haibal_gui.backends.report import escape_control_characters

    for message in messages:
        click.echo(f"haibal: {escape_control_characters(message)}", err=True)


@click.group(
    cls=_CommandGroup,
    help="Edit neural networks and see every shape. With no command, open the editor.\n\n"
    f"FILE is {registry.describe_importers()}. The exit status is 0 on success, "
    "1 when the diagram has errors, and 2 when the input is unusable.",
    invoke_without_command=True,
    subcommand_metavar="[FILE]... | COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="haibal-gui")
@click.pass_context
def commands(ctx: click.Context) -> None:
    if ctx.invoked_subcommand is None:
        ctx.invoke(edit)


@commands.command()
@click.argument("files", nargs=-1, type=_PATH_TYPE)
def edit(files: Sequence[Path] = ()) -> None:
    """Open the editor."""
    from haibal_gui.ui.app.launch import launch_editor

    # The editor has no use for numpy's threads, and starting them delays the window.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    launch_editor(files)


@commands.command()
@click.argument("file", type=_PATH_TYPE)
@_defaults_option
@_set_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option("--summary", is_flag=True, help="Print one row for each layer.")
@click.option("--explain", metavar="NODE", help="Trace each size of one node to its origin.")
@pause_garbage_collection()
def shapes(
    file: Path,
    trial: dict[str, Any],
    as_json: bool,
    summary: bool,
    explain: str | None,
    defaults: str | None,
) -> None:
    """Print every shape, and the problems."""
    from haibal_gui.backends import report
    from haibal_gui.io import diagram_files
    from haibal_gui.io.importing import load_diagram
    from haibal_gui.weights.defaults import apply_defaults
    from haibal_gui.weights.file_analysis import analyze_diagram

    if as_json + summary + (explain is not None) > 1:
        raise click.UsageError("Use only one of --json, --summary and --explain.")
    diagram = load_diagram(file)
    diagram_files.validate_size_overrides(diagram, trial)
    analysis = analyze_diagram(diagram, trial)
    apply_defaults(analysis, defaults)
    if explain is not None:
        from haibal_gui.analysis import explanations

        lines = explanations.explain_node(analysis, explain).split("\n")
        _write_stdout("\n".join(map(report.escape_control_characters, lines)))
    elif summary:
        _write_stdout(report.to_summary(analysis), end="")
    else:
        _write_stdout((report.to_json_text if as_json else report.to_table)(analysis), end="")
    sys.exit(1 if analysis.list_errors() else 0)


@commands.command("kv-cache")
@click.argument("file", type=_PATH_TYPE)
@click.option("--batch", type=click.IntRange(1), default=1, help="The number of sequences.")
@click.option("--length", type=click.IntRange(1), help="The tokens of each.  [default: 4096]")
@click.option("--dtype", help="The cache's data type.  [default: that of the weights]")
@_set_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def print_kv_cache(
    file: Path,
    batch: int,
    length: int | None,
    dtype: str | None,
    trial: dict[str, Any],
    as_json: bool,
) -> None:
    """Print the bytes of a decoder's KV cache."""
    import json

    from haibal_gui.analysis import kv_cache
    from haibal_gui.io.diagram_files import validate_size_overrides
    from haibal_gui.io.importing import load_diagram
    from haibal_gui.weights.file_analysis import analyze_diagram

    diagram = load_diagram(file)
    validate_size_overrides(diagram, trial)
    analysis = analyze_diagram(diagram, trial)
    analysis.require_no_errors("size the KV cache")
    length = length or kv_cache.DEFAULT_LENGTH
    dtype = dtype or kv_cache.get_default_cache_dtype(analysis.top)
    elements = kv_cache.count_cache_elements(analysis.top)
    byte_count = kv_cache.compute_cache_bytes(elements, batch, length, dtype)
    report = {"kv_cache_bytes": byte_count, "batch": batch, "length": length, "dtype": dtype}
    text = f"KV cache: {byte_count:,} bytes for batch {batch:,}, length {length:,} and {dtype}"
    _write_stdout(json.dumps(report) if as_json else text)


def _format_export_help() -> str:
    lines = ["Write FILE in the format that OUT's extension, or --to, selects.", "", "\b"]
    for exporter in registry.EXPORTERS:
        to_option = f"--to {exporter.name}" if exporter.is_selected_by_name else ""
        usage = f"{exporter.extension} {to_option}".strip()
        lines.append(f"{usage:<19}{exporter.description}")
    return "\n".join(lines)


@commands.command(help=_format_export_help())
@click.argument("file", type=_PATH_TYPE)
@click.argument("out", type=_PATH_TYPE)
@click.option(
    "--to",
    type=click.Choice(registry.list_exporter_names(), case_sensitive=False),
    help="The format, where the extension does not select one.",
)
@click.option(
    "--layout",
    type=click.Choice(["keras", "haibal", "pytorch", "source"], case_sensitive=False),
    default="keras",
    help="The weight naming and axis order convention.",
)
@click.option("--fold", is_flag=True, help="Replace repeated blocks by instances of subnets.")
@click.option("--layer", metavar="NAME", help="Write only this layer's weights.")
@click.option("--decimal-mark", type=click.Choice([".", ","]), default=".", help="For LabVIEW.")
@click.option("--weights", type=_PATH_TYPE, help="A checkpoint to use in place of the diagram's.")
@_defaults_option
@_set_option
@pause_garbage_collection()
def export(file: Path, out: Path, trial: dict[str, Any], fold: bool, **options: Any) -> None:
    from haibal_gui import api

    diagram = api.load(file)
    if fold and not diagram.fold():
        _write_stderr([f"{file} has no repeated blocks to fold."])
    _write_stderr(api.export(diagram, out, sizes=trial, **options))


@commands.command()
@click.argument("file", type=_PATH_TYPE)
@click.option("--inputs", type=_PATH_TYPE, help="Arrays named after the Inputs, such as IN.npz.")
@click.option("--output", type=_PATH_TYPE, help="The .npz file that gets the outputs, in order.")
@click.option("--weights", type=_PATH_TYPE, help="A checkpoint to use in place of the diagram's.")
@click.option("--seed", type=int, help="Seed for random values of Inputs that have no array.")
@click.option("--probe", multiple=True, metavar="NODE", help="Write this node's output as well.")
@click.option("--expected", type=_PATH_TYPE, help="Arrays named after layers, to compare with.")
@click.option("--tolerance", type=click.FloatRange(0), default=1e-4, help="For --expected.")
@_defaults_option
@_set_option
def run(
    file: Path,
    inputs: Path | None,
    output: Path | None,
    weights: Path | None,
    seed: int | None,
    probe: Sequence[str],
    expected: Path | None,
    tolerance: float,
    defaults: str | None,
    trial: dict[str, Any],
) -> None:
    """Run inference. With --expected, the status is 1 if a layer differs."""
    if output is None and expected is None:
        raise click.UsageError("Give --output, or --expected.")
    if output and output.suffix.lower() not in (".npz", ".safetensors"):
        raise click.BadParameter("End its name with .npz or .safetensors.", param_hint="--output")
    from haibal_gui import api
    from haibal_gui.backends.report import escape_control_characters
    from haibal_gui.io.importing import load_diagram
    from haibal_gui.runtime.inference.outputs import write_run
    from haibal_gui.serialization.referenced_files import check_overwrite_allowed

    diagram, comparison = load_diagram(file), None
    if output:
        check_overwrite_allowed(diagram, output, input_paths=[inputs, weights, expected])
    if (
        inputs is None
        and expected is None
        and seed is None
        and diagram.get_graph().find_by_type("Input")
    ):
        raise EditError("Give the Inputs arrays with --inputs, or random values with --seed.")
    options: dict[str, Any] = {"probes": probe, "weights": weights, "seed": seed, "sizes": trial}
    options["defaults"] = defaults
    if expected:
        comparison = api.compare(diagram, expected, inputs, tolerance=tolerance, **options)
    result = comparison.run if comparison else api.run(diagram, inputs, **options)
    if output:
        write_run(result, output, probe)
    _write_stderr((comparison or result).notes)
    if comparison:
        _write_stdout(
            "\n".join(
                escape_control_characters(str(x)) for x in (*comparison.differences, comparison)
            )
        )
        sys.exit(1 if comparison.first else 0)


@commands.command("match")
@click.argument("file", type=_PATH_TYPE)
@click.argument("checkpoint", type=_PATH_TYPE)
@click.option("--in-order", is_flag=True, help="Pair the ambiguous layers by position.")
def match_checkpoint(file: Path, checkpoint: Path, in_order: bool) -> None:
    """Match CHECKPOINT to the layers, print the table, and save the rules in FILE."""
    from haibal_gui import api
    from haibal_gui.backends.report import escape_control_characters

    diagram = api.load(file)
    table = api.match(diagram, checkpoint, in_order=in_order, save=True)
    rows = [
        (row.layer, row.state, row.method, row.problem or ", ".join(row.keys.values()))
        for row in table.layers
    ]
    rows += [("", "unused", "", key) for key in table.unused_keys]
    width = max(len(row[0]) for row in rows) if rows else 0
    for layer, state, method, arrays in [("Layer", "State", "By", "Arrays"), *rows]:
        _write_stdout(
            escape_control_characters(f"{layer:{width}}  {state:9}  {method:9}  {arrays}")
        )
    api.save(diagram, file)
    sys.exit(1 if any(row.problem for row in table.layers) else 0)


@commands.command()
@click.argument("file", type=_PATH_TYPE)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=1e-4,
    help="The largest difference, relative to a tensor's magnitude.",
)
@_set_option
def verify(file: Path, tolerance: float, trial: dict[str, Any]) -> None:
    """Compare FILE with the ONNX file that it came from. The status is 1 if they differ."""
    from haibal_gui.backends.report import escape_control_characters
    from haibal_gui.io import diagram_files
    from haibal_gui.io.importing import load_diagram
    from haibal_gui.runtime.inference.verification import verify_against_source
    from haibal_gui.weights.file_analysis import analyze_diagram

    diagram = load_diagram(file)
    diagram_files.validate_size_overrides(diagram, trial)
    result = verify_against_source(analyze_diagram(diagram, trial), tolerance)
    _write_stdout(escape_control_characters(str(result)))
    sys.exit(1 if result.first else 0)


@commands.command("import")
@click.argument("source", metavar="FILE.py:FUNCTION|FILE.pt2")
@click.argument("out", type=_PATH_TYPE)
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=SHAPE[:DTYPE]",
    help="An input, such as image=batch,3,224,224 or input_ids=batch,length:int64.",
)
@click.option("--python", metavar="PATH", help="The interpreter or environment that has PyTorch.")
@click.option(
    "--to",
    type=click.Choice(registry.list_exporter_names(), case_sensitive=False),
    help="The format, where the extension does not select one.",
)
def import_model(
    source: str, out: Path, inputs: Sequence[str], python: str | None, to: str | None
) -> None:
    """Import a PyTorch model. This runs the code in FILE.

    FUNCTION takes no arguments and returns the module. OUT is a .haibal.json file, or any format of
    `haibal export`.
    """
    from haibal_gui import api
    from haibal_gui.importers.torch.process import parse_model_source
    from haibal_gui.io.exporting import require_exporter
    from haibal_gui.io.torch_import import import_source
    from haibal_gui.serialization.referenced_files import is_same_file

    require_exporter(out, to)
    if is_same_file(out, path := Path(parse_model_source(source, inputs).path)):
        raise FileError(f"{out} is the file that the model comes from. Choose another name.")
    _write_stderr([f"Running the code in {path.name}."])
    diagram, notes = import_source(source, inputs, python)
    _write_stderr([*notes, *api.export(api.Diagram.copy_of(diagram), out, to=to)])


@commands.command("accept-weights")
@click.argument("file", type=_PATH_TYPE)
def accept_weights(file: Path) -> None:
    """Accept the weight files that have changed on disk, and save FILE."""
    from haibal_gui import api

    diagram = api.load(file)
    if references := diagram.accept_weights():
        api.save(diagram, file)
    _write_stderr([f"Accepted {name}." for name in references] or ["No weight file has changed."])


def _parse_columns(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> list[str] | dict[str, list[str]]:
    """Return the column names in `values`: by node if each value has the form NODE=NAME."""
    if not all("=" in value for value in values):
        return list(values)
    columns: dict[str, list[str]] = {}
    for node, _, name in (value.partition("=") for value in values):
        columns.setdefault(node, []).append(name)
    return columns


def _parse_sweep(
    ctx: click.Context, param: click.Parameter, assignments: Sequence[str]
) -> dict[str, list[Any]]:
    from haibal_gui.core.text_format import from_text

    if not all(all(assignment.partition("=")) for assignment in assignments):
        raise click.BadParameter("Give NAME=A,B,..., as in width=16,32.")
    pairs = (assignment.split("=", 1) for assignment in assignments)
    return {name.strip(): [from_text(x.strip()) for x in text.split(",")] for name, text in pairs}


def _add_data_options(command: Callable[..., None]) -> Callable[..., None]:
    columns: dict[str, Any] = {"multiple": True, "metavar": "[NODE=]NAME"}
    columns["callback"] = _parse_columns
    for decorator in (
        _defaults_option,
        click.option("--weights", type=_PATH_TYPE, help="A checkpoint to use."),
        click.option("--target", **columns, help="An array or column to predict. Repeatable."),
        click.option("--input", "inputs", **columns, help="An array or column to read."),
        click.option("--data", type=_PATH_TYPE, help="An .npz, a table or an image directory."),
        click.argument("file", type=_PATH_TYPE),
    ):
        command = decorator(command)
    return command


def _write_lines(lines: Sequence[str]) -> None:
    from haibal_gui.backends.report import escape_control_characters

    _write_stdout("\n".join(map(escape_control_characters, lines)))


def _execute_runs(directories: Sequence[Path]) -> None:
    """Train each run with a progress bar, and print the results."""
    from haibal_gui.runtime.training import progress_bar, reports

    runs = [progress_bar.execute_with_progress_bar(directory) for directory in directories]
    _write_lines(reports.format_runs(runs))
    failures = [f"Training failed. {run.message}" for run in runs if run.status == "failed"]
    _write_stderr(failures)
    sys.exit(1 if failures else 0)


@commands.command()
@_add_data_options
@click.option("--output", type=_PATH_TYPE, help="The run's directory. By default in NAME.runs.")
@click.option("--epochs", type=int)
@click.option("--batch-size", type=int)
@click.option("--learning-rate", type=float)
@click.option("--seed", type=int)
@click.option(
    "--sweep",
    multiple=True,
    metavar="NAME=A,B",
    callback=_parse_sweep,
    help="Train once for each value of a variable or setting.",
)
def train(
    file: Path,
    data: Path | None,
    output: Path | None,
    weights: Path | None,
    defaults: str | None,
    sweep: dict[str, list[Any]],
    **options: Any,
) -> None:
    """Train on PyTorch. Options override the diagram's training settings."""
    from haibal_gui.api import load, training

    settings = {name: value for name, value in options.items() if value is not None}
    runs = training.prepare_runs(load(file), data, output, sweep, weights, defaults, settings)
    _write_stderr(runs[0].record.notes)
    _execute_runs([run.directory for run in runs])


@commands.command()
@click.argument("directory", type=_PATH_TYPE)
def resume(directory: Path) -> None:
    """Continue a training run that was stopped or killed."""
    _execute_runs([directory])


@commands.command("runs")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def list_runs(directory: Path, as_json: bool) -> None:
    """List the training runs in DIRECTORY."""
    from haibal_gui.runtime.training import reports, runs

    found = runs.list_runs(directory)
    if as_json:
        _write_stdout(json.dumps(list(map(reports.summarize_run, found)), indent=2))
    else:
        _write_lines(reports.format_runs(found))


@commands.command()
@_add_data_options
@click.option("--split", type=click.Choice(["all", "training", "validation"]), default="all")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def evaluate(file: Path, as_json: bool, **options: Any) -> None:
    """Print accuracy, or the errors of a regression. It needs no PyTorch."""
    from haibal_gui import api
    from haibal_gui.runtime.evaluation.reports import format_evaluation

    evaluation = api.evaluate(api.load(file), **options)
    _write_stderr(evaluation.notes)
    if as_json:
        _write_stdout(json.dumps(evaluation.metrics))
    else:
        _write_lines(format_evaluation(evaluation))


@commands.command()
@click.argument("files", nargs=-1, type=_PATH_TYPE, metavar="OLD NEW")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option("--values/--no-values", default=True, help="Compare weight values (the default).")
@click.option("--base", type=_PATH_TYPE, help="The file of which OLD and NEW are temporary copies.")
@click.option("--git", "is_driver", is_flag=True, help="Take the arguments of a git diff driver.")
@click.option("--image", type=_PATH_TYPE, help="Also draw the comparison, as .png or .svg.")
@click.option("--window", is_flag=True, help="Also show the comparison in a window.")
def diff(
    files: Sequence[Path],
    as_json: bool,
    values: bool,
    base: Path | None,
    is_driver: bool,
    image: Path | None,
    window: bool,
) -> None:
    """Compare two models. The status is 0 if they are equal, and 1 if they differ."""
    from haibal_gui.diffing import reports
    from haibal_gui.diffing.model_diff import ModelDiff
    from haibal_gui.io import diff_inputs

    if is_driver:
        _write_lines(diff_inputs.run_git_driver(files, values))
        return
    if len(files) != 2:
        raise click.UsageError("Give two models: OLD NEW.")
    old, new = (diff_inputs.analyze_diff_input(file, base) for file in files)
    model_diff = ModelDiff(old, new, compare_values=values)
    title = str(base or " → ".join(map(str, files)))
    if image:
        from haibal_gui.ui.app.launch import get_application

        get_application(headless=True)  # Reports missing Qt libraries before an import fails.
        from haibal_gui.ui.panels.diff.image import write_comparison_image

        write_comparison_image(model_diff, title, image)
    if as_json:
        _write_stdout(json.dumps(reports.serialize_diff(model_diff)))
    else:
        _write_lines(reports.format_lines(model_diff))
    if window:
        from haibal_gui.ui.app.launch import launch_comparison

        launch_comparison(model_diff, title)
    sys.exit(0 if model_diff.is_equal else 1)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A console that cannot show a name must not stop the report.
            stream.reconfigure(errors="backslashreplace")
    try:
        commands(prog_name="haibal")
    except HaibalError as error:
        _write_stderr([str(error)])
        sys.exit(1 if isinstance(error, DiagramError) else 2)
