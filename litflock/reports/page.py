"""The report as one HTML page that needs no other file."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from litflock import __version__
from litflock.reports.comparisons import comparison_figures
from litflock.reports.runs import Group
from litflock.reports.tables import absences_table, runs_table, sites_table, summary_table
from litflock.runs.costs import CostConfig
from litflock.runs.figures import run_figures

#: Later groups are in the tables and comparisons, but get no pictures of their own.
MAX_DETAILED_GROUPS = 12


def render_page(groups: Sequence[Group], title: str, costs: CostConfig) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    runs = [run for group in groups for run in group.runs]
    return environment.get_template("report.html").render(
        title=title,
        costs=costs,
        version=__version__,
        run_count=len(runs),
        held_out=sum(bool(run.settings.get("val_split")) for run in runs),
        has_energy=any(run.mean("energy_joules") is not None for run in runs),
        summary=summary_table(groups, costs),
        comparisons=_embedded(comparison_figures(groups)),
        runs=runs_table(groups, costs),
        sites=sites_table(runs),
        absences=absences_table(runs),
        details=[
            {
                "label": group.label,
                "run": group.runs[0],
                "figures": _embedded(run_figures(group.runs[0].results)) if index < MAX_DETAILED_GROUPS else [],
            }
            for index, group in enumerate(groups)
        ],
    )


def _embedded(figures: Mapping[str, Figure]) -> list[dict[str, str]]:
    return [{"title": figure.get_suptitle(), "source": _data_address(figure)} for figure in figures.values()]


def _data_address(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The tables show a name in full where the figures' font lacks some of its letters.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
