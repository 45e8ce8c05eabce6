"""One layout of headings, tables and notes, rendered as plain text or as HTML."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MAX_ROWS = 60
_NOTE_WIDTH = 96


def format_number(value: float, digits: int = 5) -> str:
    return "NaN" if np.isnan(value) else f"{value:.{digits}g}"


@dataclass(frozen=True)
class Page:
    """The printed form of a fit: a title, lines of statistics, one table and notes."""

    title: str
    statistics: Sequence[str]
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]

    def _truncate_rows(self) -> tuple[Sequence[Sequence[str]], Sequence[str]]:
        """Return at most `_MAX_ROWS` rows, and the notes with a count of the omitted rows."""
        omitted_count = len(self.rows) - _MAX_ROWS
        truncation_notes = (
            [f"{omitted_count:,} more rows are in tidy()."] if omitted_count > 0 else []
        )
        return self.rows[:_MAX_ROWS], [*truncation_notes, *self.notes]

    def render_text(self) -> str:
        rows, notes = self._truncate_rows()
        cells = [[_escape_control_characters(cell) for cell in row] for row in (self.header, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in cells
        ]
        lines.insert(1, "-" * len(lines[0]))
        wrapped = [
            textwrap.fill(_escape_control_characters(note), _NOTE_WIDTH, subsequent_indent="  ")
            for note in notes
        ]
        heading = map(_escape_control_characters, (self.title, *self.statistics))
        return "\n".join([*heading, "", *lines, *([""] if notes else []), *wrapped])

    def render_html(self) -> str:
        rows, notes = self._truncate_rows()

        def render_row(tag: str, cells: Sequence[str]) -> str:
            alignments = ["left", *["right"] * (len(cells) - 1)]
            pairs = zip(alignments, map(html.escape, cells), strict=True)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:{s}">{c}</{tag}>' for s, c in pairs)
                + "</tr>"
            )

        heading = "<br>".join(
            [f"<strong>{html.escape(self.title)}</strong>", *map(html.escape, self.statistics)]
        )
        body = "".join(render_row("td", row) for row in rows)
        # These CSS classes stop MathJax from typesetting $...$ in a term name.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>'
            f"<table><thead>{render_row('th', self.header)}</thead><tbody>{body}</tbody></table>"
            f"<p>{'<br>'.join(map(html.escape, notes))}</p></div>"
        )


def _escape_control_characters(text: str) -> str:
    """Escape control characters so that a terminal does not interpret them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
