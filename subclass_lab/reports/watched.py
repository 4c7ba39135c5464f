"""The report of a watch, on standard error: the standard output is the program's."""

from subclass_lab.reports import listing, summary
from subclass_lab.reports.console import labelled, open_console, show, text
from subclass_lab.results import Report


def show_watched(report: Report, rank: str) -> None:
    console = open_console(stderr=True)
    ran = [result for result in report.results if result.area != "setup"]
    with console.capture() as captured:  # in one piece, since ranks share a terminal
        console.print(text(f"\nsubclass-lab watch {rank}".rstrip(), "bold"))
        notes = report.notes.items()
        rows = [(name * (n == 0), note) for name, said in notes for n, note in enumerate(said)]
        show(console, labelled(rows, indent=0))
        sections = summary.sections(report)
        for finding in (*sections.own, *sections.low):
            listing.show_finding(console, finding)
        if ran:
            console.print(text(f"\n{summary.totals(ran)}"))
        if not report.complete:
            console.print(text("The program did not finish; this is what it did until then."))
        elif not ran:
            console.print(text("Error: ", "bold red") + text(report.results[0].message))
        elif report.exit_code == 2:
            console.print(text("Error: ", "bold red") + text("no call could be compared"))
        else:
            style = "bold green" if report.ok else "bold red"
            console.print(text(summary.conclusion(report), style))
    console.file.write(captured.get())
    console.file.flush()
