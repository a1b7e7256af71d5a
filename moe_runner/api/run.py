"""The public `Run`: a run's data, with the reports that are made from it."""

from pathlib import Path

from moe_runner.reports.findings import list_findings
from moe_runner.reports.terminal import render_summary
from moe_runner.reports.timeline import write_timeline
from moe_runner.runs.run_data import RunData


class Run(RunData):
    """The result of `replay` and `open_run`. `select` filters it; `runs.schema` gives the units."""

    def findings(self) -> list[str]:
        """Sentences on where the run loses time and what to try."""
        return list_findings(self)

    def write_html(self, path: str | Path, force: bool = False) -> None:
        """Write the report as a single HTML file that works offline."""
        from moe_runner.reports.page import render_run_page, write_page  # imports Plotly, which is slow

        write_page(render_run_page(self), path, force)

    def write_timeline(self, path: str | Path, force: bool = False) -> None:
        """Write every tile of this run or selection as Chrome trace JSON, for Perfetto."""
        write_timeline(self, path, force)

    def __repr__(self) -> str:
        return render_summary(self).plain

    def _repr_html_(self) -> str:
        from moe_runner.reports.page import render_notebook_summary  # imports Plotly, which is slow

        return render_notebook_summary(self)


def open_run(path: str | Path) -> Run:
    """Read a run directory. It needs neither Ray nor the original trace."""
    return Run.read_directory(path)
