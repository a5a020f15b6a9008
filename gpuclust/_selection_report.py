"""A fitted `BestK` as a readable table, in text and in HTML."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from gpuclust.algorithms.selection.search import describe, merit

DOMINANT_SHARE = 0.95
"""A column with this share of the variance decides the clusters almost alone."""
ONE_CLOUD = (
    "No structure of separate groups: the rows form one continuous cloud. Clusters are slices of it, which "
    "can still describe a gradient or a cycle. If you expect rings or other long shapes, try FLAME."
)
_MOST_ROWS = 60
_DIRECTIONS = {"min": "lowest", "max": "highest", "elbow": "elbow"}
_UNRANKED = {"k": "k", "gap_error": "Gap error"}
_TRADITIONAL = {"elbow": "elbow", "ward": "Ward", "rule_of_thumb": "rule of thumb"}


@dataclass
class Report:
    """The words and cells that both forms show."""

    heading: str
    cautions: list[str]
    header: list[tuple[str, str]]
    """Each column's title, and which of its values is best."""
    rows: list[list[tuple[str, bool]]]
    """Each cell's text, and whether it is its column's pick."""
    footnotes: list[str]

    @classmethod
    def of(cls, search: Any) -> "Report":
        """Describe a fitted search."""
        scores, picks, decider = search.scores_, search.suggestions_, search.index_
        ks, chosen = scores["k"], {"k": search.best_k_, "objective": picks["elbow"], **picks}
        shown = np.sort(np.argsort(-merit(scores, decider), kind="stable")[:_MOST_ROWS])
        by = {"vote": "the vote", "gap": "the gap statistic"}.get(decider, describe(decider)[0])
        others = ", ".join(f"{title} {picks[name]}" for name, title in _TRADITIONAL.items())
        footnotes = [f"Traditional picks: {others}."]
        if len(shown) < len(ks):
            footnotes.append(
                f"These are the best {len(shown)} of {len(ks)} values of k; scores_ holds them all."
            )
        if search.n_samples_searched_ < len(search.labels_):
            footnotes.append(
                f"Scores are of {search.n_samples_searched_:,} of the {len(search.labels_):,} rows."
            )
        if search.n_features_searched_ < search.n_features_in_:
            footnotes.append(f"Scores are of the {search.n_features_searched_} leading principal axes.")
        if rounded := len(search.rounded_columns_):
            footnotes.append(
                f"Rounded columns: {rounded:,} of {search.n_features_in_:,}. "
                "The indices see each such value spread over its cell."
            )
        return cls(
            f"BestK: k = {search.best_k_} for {type(search.best_estimator_).__name__}, chosen by {by}."
            + " The rows fall into groups." * search.has_structure_,
            _cautions(search),
            [_header(name) for name in scores],
            [
                [(_number(column[at]), ks[at] == chosen.get(name)) for name, column in scores.items()]
                for at in shown
            ],
            footnotes,
        )

    def text(self) -> str:
        """Return aligned columns, with a star on each column's pick."""
        cells = [[f"{part} " for part in line] for line in zip(*self.header, strict=True)]
        cells += [[text + " *"[int(picked)] for text, picked in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in cells]
        return "\n".join(
            [self.heading, *self.cautions, "", *lines, "", "* marks each column's pick.", *self.footnotes]
        )

    def html(self) -> str:
        """Return a table with each column's pick in bold. Notebooks are told not to read ``$`` as TeX."""
        header = "".join(f"<th>{escape(title)}<br><small>{best}</small></th>" for title, best in self.header)
        body = "".join(
            "<tr>"
            + "".join(f"<td><b>{text} *</b></td>" if picked else f"<td>{text}</td>" for text, picked in row)
            + "</tr>"
            for row in self.rows
        )
        above, below = (
            "".join(f"<p>{escape(line)}</p>" for line in lines) for lines in (self.cautions, self.footnotes)
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.heading)}</b></p>{above}'
            f'<table style="text-align: right"><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>'
            f"<p>* marks each column's pick.</p>{below}</div>"
        )


def _header(name: str) -> tuple[str, str]:
    if name in _UNRANKED:
        return _UNRANKED[name], ""
    title, best = describe(name)
    return title, _DIRECTIONS[best]


def _number(value: Any) -> str:
    if isinstance(value, np.integer):
        return str(value)
    return "-" if np.isnan(value) else f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"


def _cautions(search: Any) -> list[str]:
    cautions = [] if search.has_structure_ else [ONE_CLOUD]
    shares = search.variance_shares_
    if len(shares) > 1 and shares.max() >= DOMINANT_SHARE:
        column = int(shares.argmax())
        name = str(search.feature_names_in_[column]) if hasattr(search, "feature_names_in_") else column
        cautions.append(
            f"Column {name!r} holds {shares.max():.1%} of the variance, so the others hardly count. "
            "If the columns have different units, scale them first with StandardScaler."
        )
    return cautions
