"""The medians of a race as a bar chart, for docs/benchmarks.svg."""

import statistics
from pathlib import Path

_LEFT, _BARS, _ROW = 160, 400, 28


def write(path: Path, samples: dict[str, list[float]], ours: str) -> None:
    medians = sorted((statistics.median(times), name) for name, times in samples.items())
    rows = []
    for row, (median, name) in enumerate(medians):
        y, width = 44 + row * _ROW, median / medians[-1][0] * _BARS
        colour, weight = ("#0969da", "bold") if name == ours else ("#8c959f", "normal")
        rows.append(
            f'<g font-weight="{weight}">'
            f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{name}</text>'
            f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="18" fill="{colour}"/>'
            f'<text x="{_LEFT + width + 6:.1f}" y="{y + 14}">{median:.1f} ms</text></g>\n'
        )
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{52 + len(rows) * _ROW}" '
        'font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n'
        '<text x="16" y="26" font-size="15">Running /bin/echo hi: the median time</text>\n'
        f"{''.join(rows)}</svg>\n"
    )
