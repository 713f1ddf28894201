"""Write a table as Markdown and as LaTeX. Users' text stays text in both."""

import re

from secondsite.report.page import Cell, ReportTable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


def markdown(table: ReportTable) -> bytes:
    def line(cells: list[str] | list[str | Cell]) -> str:
        return f"| {' | '.join(_for_markdown(str(cell)) for cell in cells)} |"

    lines = [line(table.header), "|---" * len(table.header) + "|", *map(line, table.rows)]
    parts = _for_markdown(table.caption), "\n".join(lines), _for_markdown(table.note)
    return ("\n\n".join(parts) + "\n").encode()


def _for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def latex(table: ReportTable) -> bytes:
    """Return the table as LaTeX, which needs the packages booktabs, longtable and array."""

    def cell(content: str | Cell) -> str:
        if isinstance(content, str) or not content.detail:
            return _for_latex(str(content))
        return rf"{_for_latex(content.text)}\newline{{\tiny {_for_latex(content.detail)}}}"

    def line(cells: list[str] | list[str | Cell]) -> str:
        return " & ".join(map(cell, cells)) + r" \\"

    width = rf"\dimexpr\linewidth/{len(table.header)}-2\tabcolsep\relax"
    lines = [
        r"% Needs \usepackage{array,booktabs,longtable}",
        r"{\scriptsize\setlength{\tabcolsep}{2pt}",
        rf"\begin{{longtable}}{{*{{{len(table.header)}}}{{>{{\raggedright\arraybackslash}}p{{{width}}}}}}}",
        rf"\caption{{{_for_latex(f'{table.caption}. {table.note}')}}} \\",
        *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
        r"\end{longtable}}",
    ]
    return ("\n".join(lines) + "\n").encode()


def _for_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(mark, mark) for mark in " ".join(text.split()))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)
