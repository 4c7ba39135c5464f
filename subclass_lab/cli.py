"""The ``subclass-lab`` command. Each command imports what it needs, to keep ``--help`` quick."""

import contextlib
import dataclasses
import functools
import importlib
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from subclass_lab.results import Report
    from subclass_lab.runner.selection import Selection
    from subclass_lab.vocabulary.cells import Settings

__all__ = ["main"]

F = TypeVar("F", bound=Callable[..., Any])


class _CannotRun(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    from subclass_lab.results import LabError
    from subclass_lab.vocabulary.words import printable

    # A CI host ends a job with SIGTERM. Stop as for Ctrl-C, which leaves nothing behind.
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        yield
    except LabError as error:
        raise _CannotRun(printable(str(error))) from None
    except KeyboardInterrupt:
        raise _CannotRun("interrupted") from None
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="subclass-lab")
def main() -> None:
    """Find the silent faults of torch.Tensor subclasses."""


def _read_config(context: click.Context, _: click.Parameter, is_ignored: bool) -> None:
    if not is_ignored and not context.resilient_parsing:
        from subclass_lab.user_files.config import load_defaults

        with _without_traceback():
            defaults = load_defaults(Path.cwd())
        if context.command.name == "fuzz":  # its reports must not replace those of `check`
            defaults = {key: defaults[key] for key in _SHARED_DEFAULTS if key in defaults}
        context.default_map = defaults


_file = functools.partial(click.option, type=Path, metavar="FILE")
_SHARED_DEFAULTS = ("targets", "device", "seed", "timeout", "jobs", "strict")
_FORMATS = ("json", "junit", "markdown", "html")
_targets = click.argument("targets", nargs=-1, metavar="[TARGET]...")
_json = _file("--json", help="Write every result here.")
_repro_dir = _file("--repro-dir", metavar="DIR", help="Write a script for each finding here.")
_strict = click.option("--strict/--no-strict", help="Also fail on warn and upstream.")
_jobs = click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Workers at once.")
_device = click.option("--device", default="cpu", show_default=True, help="Where tensors are made.")
_checks = click.option("--checks", multiple=True, metavar="FILE_OR_MODULE", help="Add your own.")
_no_config = click.option(
    "--no-config",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_read_config,
    help="Ignore [tool.subclass-lab] in pyproject.toml.",
)


def _seconds(name: str, default: float, help: str) -> Callable[[F], F]:
    positive = click.FloatRange(0, min_open=True)
    return click.option(name, type=positive, default=default, show_default=True, help=help)


def _settings(options: dict[str, Any]) -> "Settings":
    from subclass_lab.vocabulary.cells import Settings

    if any(map(math.isnan, (options["timeout"], options.get("seconds", 0)))):
        raise click.UsageError("a time must be a number, not nan")
    return Settings(
        **{name: options.get(name, False) for name in ("device", "seed", "timeout", "thorough")},
        is_configured=bool(click.get_current_context().default_map),
    )


def _selection(only: Sequence[str], skip: Sequence[str], checks: Sequence[str]) -> "Selection":
    from subclass_lab.runner.selection import Selection

    configured = (click.get_current_context().default_map or {}).get("checks", ())
    return Selection.of(only, skip, [*configured, *checks])


def _require_writable(options: dict[str, Any]) -> None:
    from subclass_lab.results import LabError
    from subclass_lab.user_files import access

    if options["repro_dir"]:
        access.make_directory(options["repro_dir"])  # a report may go there too
    taken: dict[Path, str] = {}
    for name in ("baseline", *_FORMATS):
        if (path := options.get(name)) is None:
            continue
        if name in _FORMATS:
            access.require_writable(path)
        if (other := taken.setdefault(path.resolve(), name)) != name and not path.is_char_device():
            raise LabError(f"--{other} and --{name} both name {path}")


def _publish(report: "Report", options: dict[str, Any]) -> None:
    from subclass_lab.reports import annotations, terminal
    from subclass_lab.user_files import access

    try:
        for name in (name for name in _FORMATS if options.get(name)):
            if name == "json":
                text = report.to_json()
            else:
                text = importlib.import_module(f"subclass_lab.reports.{name}").render(report)
            access.write(options[name], text)
    finally:
        with annotations.annotating(report):
            terminal.show_report(report, verbose=options.get("verbose", False))


@main.command()
@_targets
@click.option("--only", multiple=True, metavar="AREA_OR_CHECK[,...]", help="Run only these.")
@click.option("--skip", multiple=True, metavar="AREA_OR_CHECK[,...]", help="Leave these out.")
@_checks
@click.option("--require", multiple=True, metavar="WORKFLOW[,...]", help="Fail unless these work.")
@click.option("--min-coverage", type=float, metavar="PERCENT", help="Fail if less of a class ran.")
@click.option("--fail-on", multiple=True, metavar="any|high|own[,...]", help="Let the rest pass.")
@_file("--baseline", help="Fail only on what differs from this file.")
@click.option("--update-baseline", is_flag=True, help="Accept this run's results into it.")
@_json
@_file("--junit", help="Write JUnit XML here.")
@_file("--markdown", help="Write a job summary here.")
@_file("--html", help="Write a page with a heat map here.")
@_repro_dir
@click.option("--pdb", is_flag=True, help="Run in this process, and debug the first finding.")
@click.option("-v", "--verbose", is_flag=True, help="Show every finding in full, and every skip.")
@click.option("--thorough/--no-thorough", help="Try every OpInfo sample and dtype, and inductor.")
@_strict
@_seconds("--timeout", 60, "The time limit of one cell, in seconds.")
@_jobs
@_device
@click.option("--seed", type=int, default=0, show_default=True, help="Seeds the input values.")
@_no_config
def check(targets: tuple[str, ...], **options: Any) -> None:
    """Check subclasses; with no TARGET, the zoo.

    A TARGET is module:name or file.py:name, where the name is a class, an instance, a model, a
    state dict, a from_dense function, a SubclassInfo, or a list or dict of them. A bare module or
    file stands for the classes and infos that it defines.

    Exit status: 0 nothing failed, 1 findings, 2 the run could not be done.
    """
    from subclass_lab._run import Run
    from subclass_lab.reports import terminal
    from subclass_lab.runner.plan import plan_for_names

    settings = _settings(options)
    with _without_traceback():
        _require_writable(options)
        names = "jobs", "strict", "repro_dir", "baseline", "update_baseline", "pdb", "require"
        run = Run(settings, *(options[name] for name in (*names, "min_coverage", "fail_on")))
        with terminal.Progress(hidden=options["pdb"]) as progress:
            selection = _selection(options["only"], options["skip"], options["checks"])
            plan = plan_for_names(targets, selection, settings)
            progress.begin(len(plan.cells) * len(plan.targets))
            report = run.check(plan, progress.advance)
        _publish(report, options)
        if options["update_baseline"]:
            terminal.show_update(report)
        if options["pdb"] and report.complete:
            from subclass_lab.runner import debugging

            debugging.post_mortem(report, plan)
    raise SystemExit(report.exit_code)


@main.command()
@_targets
@_seconds("--seconds", 30, "How long to search each subject.")
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the programs.")
@_repro_dir
@_json
@_strict
@_seconds("--timeout", 60, "The time limit of one step, in seconds.")
@_jobs
@_device
@_no_config
def fuzz(targets: tuple[str, ...], **options: Any) -> None:
    """Search for faults that need a sequence of steps, and shrink the first.

    Targets and exit statuses are those of `check`.
    """
    from subclass_lab._run import Run
    from subclass_lab.reports import terminal
    from subclass_lab.runner.plan import plan_for_names

    settings = _settings(options)
    with _without_traceback():
        _require_writable(options)
        run = Run(settings, options["jobs"], options["strict"], options["repro_dir"])
        with terminal.Progress() as progress:
            plan = plan_for_names(targets, None, settings)
            report = run.fuzz(plan, options["seconds"], progress.show_search)
        _publish(report, options)
    raise SystemExit(report.exit_code)


@main.command(context_settings={"allow_interspersed_args": False})
@_json
@_repro_dir
@_strict
@click.argument("script", type=Path)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def watch(script: Path, arguments: tuple[str, ...], **options: Any) -> None:
    """Run a Python script, and compare each operator on a subclass with its dense twin.

    The report goes to standard error. Exit status: the script's if it fails, and else 0 nothing
    failed, 1 findings, 2 it touched no subclass.
    """
    from subclass_lab.reports import watched
    from subclass_lab.user_files import access
    from subclass_lab.watching import program, session

    def finish(is_complete: bool) -> int:
        report = dataclasses.replace(run.report, complete=is_complete)
        with _without_traceback():
            try:
                if options["json"]:
                    access.write(options["json"], report.to_json())
            finally:
                watched.show_watched(report, program.label_of_this_rank())
        return report.exit_code

    with _without_traceback():
        program.require_a_script(script)
        if options["json"]:  # the script may change directory
            options["json"] = program.for_this_rank(options["json"].absolute())
        _require_writable(options)
        run = session.watch(repro_dir=options["repro_dir"], strict=options["strict"])
    raise SystemExit(program.run(script, arguments, run, finish))


@main.command()
@click.argument("old", type=Path, metavar="OLD.json")
@click.argument("new", type=Path, metavar="NEW.json")
def diff(old: Path, new: Path) -> None:
    """Say what broke and what was fixed between two reports.

    Exit status: 0 no regression, 1 a regression, 2 they cannot be compared.
    """
    from subclass_lab.baseline import diffing
    from subclass_lab.reports import difference, stored

    with _without_traceback():
        before, after = stored.load(old), stored.load(new)
        found = diffing.between(before, after)
    difference.show_difference(before, after, found)
    raise SystemExit(1 if found.regressions else 0 if after.complete else 2)


@main.command()
@click.argument("report", type=Path, metavar="REPORT.json")
@_file("--baseline", required=True, help="The file to update.")
@_no_config
def accept(report: Path, baseline: Path) -> None:
    """Update a baseline from the JSON report of a run, such as CI's, without running it again."""
    from subclass_lab.baseline import accepting
    from subclass_lab.reports import stored, terminal

    with _without_traceback():
        accepting.accept(stored.load(report), str(report), baseline)
    terminal.show_written(str(baseline))


@main.command()
@click.argument("target")
@_file("-o", "--output", help="By default, a new file in tests/.")
def init(target: str, output: Path | None) -> None:
    """Write a pytest file with the SubclassInfo that the lab infers. Overwrites nothing."""
    from subclass_lab.reports import terminal
    from subclass_lab.runner import pytest_file

    with _without_traceback():
        terminal.show_next_steps(*pytest_file.write_test_file(target, output))


@main.command("list")
@_checks
@_no_config
def list_(checks: tuple[str, ...]) -> None:
    """List the zoo's subjects and every check."""
    from subclass_lab.checks import CHECKS
    from subclass_lab.checks.own import load_checks
    from subclass_lab.reports import catalogue
    from subclass_lab.zoo import subclass_db

    classes = {info.name: cls.__name__ for cls, info in subclass_db.items()}
    with _without_traceback():
        own = [made for made, _ in load_checks(_selection((), (), checks).checks)]
    catalogue.show_list(classes, [*CHECKS.values(), *own])


@main.command()
@click.argument("name", metavar="CHECK")
@_checks
@_no_config
def explain(name: str, checks: tuple[str, ...]) -> None:
    """Say what a check requires, why, and how to meet it. A cell id or an area works too."""
    from subclass_lab.reports import catalogue
    from subclass_lab.runner.worker.catalogue import chosen_checks

    with _without_traceback():
        catalogue.show_explanations(chosen_checks(_selection([name], (), checks)))
