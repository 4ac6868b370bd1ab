"""`edgeyolo models`: list the pretrained models and the trainable networks."""

from __future__ import annotations

import argparse

from edgeyolo_core.common.paths import get_cache_directory
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import KNOWN_MODELS, STARTER, STARTER_FILE, get_cached_model_path
from edgeyolo_core.models.catalog import CATALOG, format_network_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Set the help epilog of `parser`. This verb has no arguments."""
    parser.epilog = "A name from the first table can be used instead of a model file."


def run_command(_: argparse.Namespace) -> int:
    """Print the pretrained models with their cache state and the networks with their sizes, and return 0."""
    print(f"{'NAME':<30}{'CLASSES':<10}{'SIZE':<9}STATE")
    starter_info = ModelFile.read(STARTER_FILE).info
    size = "{}x{}".format(*starter_info.default_wh)
    print(f"{STARTER:<30}{', '.join(starter_info.classes):<10}{size:<9}in the package")
    for name, known_model in KNOWN_MODELS.items():
        state = "cached" if get_cached_model_path(name).is_file() else "downloads on first use"
        size = f"{known_model.input_side}x{known_model.input_side}"
        print(f"{name:<30}{known_model.dataset:<10}{size:<9}{state}")
    print(f"\nThe cache is {get_cache_directory()}.")
    print("\nNetworks for `train --model`, which start from random weights. Counts are after fusion, with 80 classes.")
    print(f"{'NAME':<21}{'SIZE':<11}{'PARAMETERS':>11}{'GFLOPS':>8}  PUBLISHED COCO AP, NOT MEASURED HERE")
    for name, (side, parameter_count, gflops, published_ap) in CATALOG.items():
        size = f"{side}x{side}"
        print(f"{format_network_name(name):<21}{size:<11}{parameter_count:>11,}{gflops:>8.1f}  {published_ap or '-'}")
    return 0
