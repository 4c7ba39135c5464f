"""The ``subclass-lab`` command. Each command imports what it needs, to keep ``--help`` quick."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

__all__ = ["main"]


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


@main.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@click.option("--only", multiple=True, metavar="AREA_OR_CHECK[,...]", help="Run only these.")
@click.option("--skip", multiple=True, metavar="AREA_OR_CHECK[,...]", help="Leave these out.")
@click.option("--json", "json_path", type=Path, metavar="FILE", help="Write every result here.")
@click.option(
    "--thorough", is_flag=True, help="Try every OpInfo sample and dtype, and the inductor backend."
)
@click.option("--strict", is_flag=True, help="Also fail on warn and upstream.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="The time limit of one cell.",
)
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Subjects to run at once.")
@click.option("--device", default="cpu", show_default=True, help="Where to make the tensors.")
@click.option("--seed", type=int, default=0, show_default=True, help="Seeds the input values.")
def check(
    targets: tuple[str, ...],
    only: tuple[str, ...],
    skip: tuple[str, ...],
    json_path: Path | None,
    thorough: bool,
    strict: bool,
    timeout: float,
    jobs: int | None,
    device: str,
    seed: int,
) -> None:
    """Check subclasses; with no TARGET, the zoo.

    A TARGET is module:name or file.py:name, where the name is a class, a from_dense function, a
    SubclassInfo, or a list or dict of them. A bare module or file stands for all that it defines.

    Exit status: 0 nothing failed, 1 findings, 2 the run could not be done.
    """
    from subclass_lab.reports import files, terminal
    from subclass_lab.runner.cells import Settings, split_selectors
    from subclass_lab.runner.session import Session, survey

    settings = Settings(device, seed, timeout, thorough)
    with _without_traceback():
        if json_path:
            files.require_writable(json_path)
        with terminal.Progress() as progress:
            selectors = split_selectors(only), split_selectors(skip)
            environment, cells, entries = survey(targets, *selectors, settings)
            progress.begin(len(cells) * len(entries))
            report = Session(entries, cells, settings, progress.advance).run(
                environment, jobs, strict
            )
        try:
            if json_path:
                files.write(json_path, report.to_json())
        finally:
            terminal.show_report(report)
    raise SystemExit(report.exit_code)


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
