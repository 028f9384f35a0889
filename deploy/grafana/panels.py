"""The kinds of panel, and the frame around them. Queries are written without the stack."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models

Panel = stat.Panel | timeseries.Panel

_SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")


def chart(title: str, about: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """`queries` has each legend with its PromQL."""
    return (
        timeseries.Panel()
        .title(title)
        .description(about)
        .unit(unit)
        .span(8)
        .height(8)
        .legend(common.VizLegendOptions().show_legend(True))
        .targets([_query(*each, ascii_uppercase[n]) for n, each in enumerate(queries.items())])
    )


def answer(title: str, about: str, legend: str, query: str, otherwise: str) -> stat.Panel:
    """Shows the name of whichever series the query gives now."""
    return (
        stat.Panel()
        .title(title)
        .description(about)
        .span(8)
        .height(8)
        .text_mode(kinds.BigValueTextMode.NAME)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .no_value(otherwise)
        .with_target(_query(legend, query, "A").instant())
    )


def rate(counter: str, by: str | None = None) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({counter}[$__rate_interval]))"


def board(name: str, panels: Sequence[Panel]) -> models.Dashboard:
    stacks = (
        dashboard.QueryVariable("stack")
        .datasource(_SOURCE)
        .query("label_values(millrace_redis_up, stack)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    others = dashboard.DashboardLink("Millrace").type(models.DashboardLinkType.DASHBOARDS)
    builder = (
        dashboard.Dashboard(f"Millrace {name}")
        .uid(f"millrace-{name.lower()}")
        .tags(["millrace"])
        .link(others.tags(["millrace"]).keep_time(True))
        .time("now-1h", "now")
        .refresh("15s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(stacks)
    )
    for number, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(number).datasource(_SOURCE))
    return builder.build()


def _query(legend: str, query: str, ref: str) -> prometheus.Dataquery:
    scoped = re.sub(
        r"\b(millrace_\w+)(?:\{(.*?)\})?",
        lambda found: found[1] + "{" + ", ".join(filter(None, ['stack="$stack"', found[2]])) + "}",
        query,
    )
    return prometheus.Dataquery().expr(scoped).legend_format(legend).ref_id(ref).range()
