"""The ``subclass-lab`` command. Each command imports what it needs, to keep ``--help`` quick."""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from subclass_lab.results import Report
    from subclass_lab.runner.cells import Settings

__all__ = ["main"]

F = TypeVar("F", bound=Callable[..., Any])


class _CannotRun(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    from subclass_lab.results import LabError, printable

    try:
        yield
    except LabError as error:
        raise _CannotRun(printable(str(error))) from None
    except KeyboardInterrupt:
        raise _CannotRun("interrupted") from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="subclass-lab")
def main() -> None:
    """Find the silent faults of torch.Tensor subclasses."""


def _read_config(context: click.Context, _: click.Parameter, is_ignored: bool) -> None:
    if not is_ignored and not context.resilient_parsing:
        from subclass_lab import _config

        with _without_traceback():
            defaults = _config.load(Path.cwd())
        if context.command.name == "fuzz":  # its reports must not replace those of `check`
            defaults = {key: defaults[key] for key in _SHARED_DEFAULTS if key in defaults}
        context.default_map = defaults


def _file(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, type=Path, metavar="FILE", help=help)


_SHARED_DEFAULTS = ("targets", "device", "seed", "timeout", "jobs", "strict")
_FORMATS = ("json", "junit", "markdown", "html")
_targets = click.argument("targets", nargs=-1, metavar="[TARGET]...")
_json = _file("--json", "Write every result here.")
_repro_dir = click.option(
    "--repro-dir", type=Path, metavar="DIR", help="Write a script for each finding here."
)
_strict = click.option("--strict/--no-strict", help="Also fail on warn and upstream.")
_jobs = click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Workers at once.")
_device = click.option("--device", default="cpu", show_default=True, help="Where tensors are made.")
_no_config = click.option(
    "--no-config",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_read_config,
    help="Ignore [tool.subclass-lab] in pyproject.toml.",
)


def _timeout(of: str) -> Callable[[F], F]:
    return click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        default=60.0,
        show_default=True,
        metavar="SECONDS",
        help=f"The time limit of one {of}.",
    )


def _settings(options: dict[str, Any]) -> "Settings":
    from subclass_lab.runner.cells import Settings

    if any(map(math.isnan, (options["timeout"], options.get("seconds", 0)))):
        raise click.UsageError("a time must be a number, not nan")
    return Settings(
        **{name: options.get(name, False) for name in ("device", "seed", "timeout", "thorough")},
        is_configured=bool(click.get_current_context().default_map),
    )


def _require_writable(options: dict[str, Any]) -> None:
    from subclass_lab import _files
    from subclass_lab.results import LabError

    if options["repro_dir"]:
        _files.make_directory(options["repro_dir"])  # a report may go there too
    taken: dict[Path, str] = {}
    for name in ("baseline", *_FORMATS):
        if (path := options.get(name)) is None:
            continue
        if name in _FORMATS:
            _files.require_writable(path)
        if (other := taken.setdefault(path.resolve(), name)) != name and not path.is_char_device():
            raise LabError(f"--{other} and --{name} both name {path}")


def _publish(report: "Report", options: dict[str, Any]) -> None:
    from subclass_lab import _files
    from subclass_lab.reports import terminal

    try:
        for name in (name for name in _FORMATS if options.get(name)):
            if name == "json":
                text = report.to_json()
            else:
                text = importlib.import_module(f"subclass_lab.reports.{name}").render(report)
            _files.write(options[name], text)
    finally:
        terminal.show_report(report)


@main.command()
@_targets
@click.option("--only", multiple=True, metavar="AREA_OR_CHECK[,...]", help="Run only these.")
@click.option("--skip", multiple=True, metavar="AREA_OR_CHECK[,...]", help="Leave these out.")
@_file("--baseline", "Fail only on what differs from this file.")
@click.option("--update-baseline", is_flag=True, help="Accept this run's results into it.")
@_json
@_file("--junit", "Write JUnit XML here.")
@_file("--markdown", "Write a job summary here.")
@_file("--html", "Write a page with a heat map here.")
@_repro_dir
@click.option("--pdb", is_flag=True, help="Run in this process, and debug the first finding.")
@click.option(
    "--thorough/--no-thorough", help="Try every OpInfo sample and dtype, and the inductor backend."
)
@_strict
@_timeout("cell")
@_jobs
@_device
@click.option("--seed", type=int, default=0, show_default=True, help="Seeds the input values.")
@_no_config
def check(targets: tuple[str, ...], **options: Any) -> None:
    """Check subclasses; with no TARGET, the zoo.

    A TARGET is module:name or file.py:name, where the name is a class, a from_dense function, a
    SubclassInfo, or a list or dict of them. A bare module or file stands for all that it defines.

    Exit status: 0 nothing failed, 1 findings, 2 the run could not be done.
    """
    from subclass_lab.reports import terminal
    from subclass_lab.runner.cells import split_selectors
    from subclass_lab.runner.entries import survey
    from subclass_lab.runner.run import Run

    settings = _settings(options)
    with _without_traceback():
        _require_writable(options)
        names = "jobs", "strict", "baseline", "update_baseline", "repro_dir", "pdb"
        run = Run(settings, *(options[name] for name in names))
        with terminal.Progress(hidden=options["pdb"]) as progress:
            selectors = split_selectors(options["only"]), split_selectors(options["skip"])
            found = survey(targets, *selectors, settings)
            progress.begin(len(found.cells) * len(found.entries))
            report = run.execute(found, progress.advance)
        _publish(report, options)
        if options["update_baseline"]:
            terminal.show_update(report)
        if options["pdb"] and report.complete:
            from subclass_lab.runner import debugging

            debugging.post_mortem(report, found)
    raise SystemExit(report.exit_code)


@main.command()
@_targets
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=30.0,
    show_default=True,
    metavar="N",
    help="How long to search each subject.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the programs.")
@_repro_dir
@_json
@_strict
@_timeout("step")
@_jobs
@_device
@_no_config
def fuzz(targets: tuple[str, ...], **options: Any) -> None:
    """Search for faults that need a sequence of steps, and shrink the first.

    Targets and exit statuses are those of `check`.
    """
    from subclass_lab.reports import terminal
    from subclass_lab.runner import repros
    from subclass_lab.runner.entries import survey
    from subclass_lab.runner.fuzzing import Fuzzing

    settings = _settings(options)
    with _without_traceback():
        _require_writable(options)
        if options["repro_dir"]:
            repros.prepare(options["repro_dir"])
        with terminal.Progress() as progress:
            found = survey(targets, ["copy"], [], settings)
            fuzzing = Fuzzing(found, settings, options["seconds"], progress.show_search)
            report = fuzzing.run(options["jobs"], options["strict"], options["repro_dir"])
        _publish(report, options)
    raise SystemExit(report.exit_code)


@main.command()
@click.argument("old", type=Path, metavar="OLD.json")
@click.argument("new", type=Path, metavar="NEW.json")
def diff(old: Path, new: Path) -> None:
    """Say what broke and what was fixed between two reports.

    Exit status: 0 no regression, 1 a regression, 2 they cannot be compared.
    """
    from subclass_lab import changes
    from subclass_lab.reports import difference, stored

    with _without_traceback():
        before, after = stored.load(old), stored.load(new)
        found = changes.between(before, after)
    difference.show_difference(before, after, found)
    raise SystemExit(1 if found.regressions else 0 if after.complete else 2)


@main.command()
@click.argument("target")
@click.option("-o", "--output", type=Path, metavar="FILE", help="By default, a new file in tests/.")
def init(target: str, output: Path | None) -> None:
    """Write a pytest file with the SubclassInfo that the lab infers. Overwrites nothing."""
    from subclass_lab.reports import terminal
    from subclass_lab.runner import scaffold

    with _without_traceback():
        terminal.show_next_steps(*scaffold.write_test_file(target, output))


@main.command("list")
def list_() -> None:
    """List the zoo's subjects and every check."""
    from subclass_lab.checks import CHECKS
    from subclass_lab.reports import catalogue
    from subclass_lab.zoo import subclass_db

    classes = {info.name: cls.__name__ for cls, info in subclass_db.items()}
    catalogue.show_list(classes, CHECKS.values())


@main.command()
@click.argument("name", metavar="CHECK")
def explain(name: str) -> None:
    """Say what a check requires, why, and how to meet it. A cell id or an area works too."""
    from subclass_lab.checks import CHECKS
    from subclass_lab.reports import catalogue
    from subclass_lab.runner.plan import plan

    with _without_traceback():
        cells = plan([name.strip()])
    catalogue.show_explanations([CHECKS[name] for name in dict.fromkeys(c.check for c in cells)])
