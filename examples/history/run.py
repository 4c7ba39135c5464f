"""Run the lab on the releases in bugs.toml, and say which of their bugs it finds.

    python examples/history/run.py [--releases FOLDER] [ID...]

A bug is caught if a cell that matches its `sign` fails on the old release, and has no such problem
on the fixed one. It is flagged if that cell only warns, or blames torch. Its witness is run first.
"""

import collections
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import click

HERE = Path(__file__).resolve().parent
BUGS = tomllib.loads((HERE / "bugs.toml").read_text())
WORDS = {"fail": "caught", "warn": "flagged", "upstream": "flagged"}
SHOWN = ("id", "heading", "message", "operator", "location")


@dataclass(frozen=True)
class Release:
    package: str
    version: str
    home: Path

    @functools.cached_property
    def folder(self) -> Path:
        folder = self.home / f"{self.package}-{self.version}"
        if not folder.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "-t", folder, f"{self.package}=={self.version}"], check=True)
        return folder

    def python(self, *arguments: object) -> int:
        path = os.pathsep.join(map(str, [HERE / "hidden", self.folder]))
        command, env = [sys.executable, "-B", *map(str, arguments)], {"PYTHONPATH": path}
        return subprocess.run(
            command, cwd=HERE, env=os.environ | env, capture_output=True
        ).returncode


@functools.cache
def problems_of(release: Release, info: str, *selection: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = ["-m", "subclass_lab", "check", f"infos.py:{info}", "--no-config"]
        release.python(*command, "--json", report, *selection)
        if not report.exists():
            raise click.ClickException(f"{info} cannot be checked on {release.folder.name}")
        return [one for one in json.loads(report.read_text())["results"] if one["status"] in WORDS]


def text_of(result: dict) -> str:
    texts = [*(str(result.get(key) or "") for key in SHOWN), *result.get("also", ())]
    return " ".join(" ".join(texts).split())


def verdict_on(name: str, home: Path) -> tuple[str, str]:
    bug = BUGS[name]
    old, fixed = (Release(bug["package"], bug[side], home) for side in ("old", "fixed"))
    if not old.python("witnesses.py", name) or fixed.python("witnesses.py", name):
        return "unproven", "its witness does not tell the two releases apart"

    def about_it(release: Release, *selection: str) -> dict[str, dict]:
        found = problems_of(release, bug["info"], *selection)
        return {one["id"]: one for one in found if re.search(bug["sign"], text_of(one))}

    before = about_it(old, "--skip", "libraries,distributed,training")
    after = about_it(fixed, "--only", ",".join(before)) if before else {}
    mended = [
        result
        for cell, result in before.items()
        if cell not in after or after[cell]["message"][:40] != result["message"][:40]
    ]
    return min(((WORDS[one["status"]], text_of(one)) for one in mended), default=("missed", ""))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BUGS)))
@click.option("--releases", type=Path, default="build/releases", help="Where they are installed.")
def main(names: tuple[str, ...], releases: Path) -> None:
    counts = collections.Counter()
    for name in names or BUGS:
        word, text = verdict_on(name, releases.resolve())
        counts[word] += 1
        click.echo(f"{name:32} {word:8} {text[:200]}")
    click.echo(", ".join(f"{count} {word}" for word, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
