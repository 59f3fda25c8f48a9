"""Draws the steps in `make bench`'s JSON beside the peer's, as an SVG on the standard output."""

import argparse
import json
from html import escape
from pathlib import Path

LEFT, WIDTH, TOP, PITCH = 170, 400, 34, 32  # the peer's time is WIDTH long


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report = json.loads(parser.parse_args().report.read_text())
    rows = [row for row in report["rows"].values() if "ratio" in row and "backend" in row]
    height = TOP + PITCH * len(rows) + 8
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" width="760"'
        ' font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n'
        f'<text x="{LEFT}" y="20">Time a step: stserve (blue) within compiled PyTorch (grey)</text>'
    )
    for index, row in enumerate(rows):
        y = TOP + PITCH * index
        title = escape(row["title"].removesuffix(", ms"))
        print(
            f'<text x="{LEFT - 10}" y="{y + 16}" text-anchor="end">{title}</text>\n'
            f'<rect x="{LEFT}" y="{y}" width="{WIDTH}" height="22" fill="#d0d4da"/>\n'
            f'<rect x="{LEFT}" y="{y}" width="{WIDTH * row["ratio"]:.0f}" height="22"'
            ' fill="#2563b0"/>\n'
            f'<text x="{LEFT + WIDTH + 10}" y="{y + 16}">'
            f"{row['ours']:.2f} of {row['peer']:.2f} ms</text>"
        )
    print("</svg>")


if __name__ == "__main__":
    main()
