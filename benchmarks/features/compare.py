"""Times each feature beside its floor or its best peer, as a Markdown table: compare.py DATA_DIRECTORY [GROUP...]."""

import argparse
import importlib
import re
import tempfile
from pathlib import Path

from comparison import Comparison, Inputs
from edgeyolo_core.common.timing import measure_median_ms

GROUPS = sorted(path.stem[: -len("_rows")] for path in Path(__file__).parent.glob("*_rows.py"))
# A feature is flagged above this multiple of its reference's time.
MAX_TIME_RATIOS = {"floor": 1.5, "peer": 1.0}


def measure_row(comparison: Comparison) -> str:
    operations = {"feature": comparison.run_feature, "reference": comparison.run_reference}
    feature_ms, reference_ms = measure_median_ms(operations, comparison.duration_s, comparison.min_rounds).values()
    time_ratio = feature_ms / reference_ms
    result = f"{time_ratio:.2f} x floor" if comparison.reference_type == "floor" else f"{1 / time_ratio:.2f} x faster"
    if time_ratio > MAX_TIME_RATIOS[comparison.reference_type]:
        result = f"**{result}**"
    feature_time, reference_time = (f"{float(f'{time_ms:.3g}'):,g}" for time_ms in (feature_ms, reference_ms))
    return f"| {comparison.feature} | {feature_time} | {comparison.reference} | {reference_time} | {result} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"Any of: {', '.join(GROUPS)}. Default: all.")
    parser.add_argument("--match", default="", help="Measure only the features that match this regular expression.")
    parser.add_argument("--work-directory", type=Path, help="Keep the generated inputs here, and reuse them.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = Inputs(
            arguments.data_directory.resolve(), (arguments.work_directory or Path(temporary_directory)).resolve()
        )
        inputs.work_directory.mkdir(parents=True, exist_ok=True)
        print("| Feature | ms | Floor or peer | ms | Ratio |\n|---|---|---|---|---|")
        for group in arguments.groups:
            for comparison in importlib.import_module(f"{group}_rows").generate_comparisons(inputs):
                if re.search(arguments.match, comparison.feature):
                    print(measure_row(comparison), flush=True)
