"""An experiment whose numbers are kept in benchmark/results/, and its picture in static/."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lib import CHECKOUT


@dataclass
class FigureArgs:
    results: Path | None = None
    """the JSON file of the numbers; None: ours, in benchmark/results/"""
    figure: Path | None = None
    """their picture; None: ours, in static/"""
    redraw: bool = False
    """only draw, from the stored results"""


def measure_and_draw(name: str, args: Any, measure: Callable[[Any], Any], draw: Callable[[Any, Path], None]) -> Any:
    stored = args.results or CHECKOUT / f"benchmark/results/{name}.json"
    if not args.redraw:
        stored.write_text(json.dumps(measure(args)) + "\n")
    results = json.loads(stored.read_text())
    draw(results, args.figure or CHECKOUT / f"static/{name}.png")
    return results
