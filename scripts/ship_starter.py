"""Replace the bundled starter.pt and starter.onnx: ship_starter.py CHECKPOINT."""

import sys
from dataclasses import replace
from pathlib import Path

from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_zoo.registry import STARTER_FILE
from edgeyolo_core.models.checkpoints.native import load_checkpoint, save_checkpoint

checkpoint = replace(load_checkpoint(Path(sys.argv[1])), origin="starter (edgeyolo_nano)", ap=None, training=None)
save_checkpoint(STARTER_FILE.with_suffix(".pt"), checkpoint, fp16=True)
# Converted from the FP16 checkpoint, so that both files have the same weights.
convert_model(STARTER_FILE.with_suffix(".pt"), STARTER_FILE)
print(f"Replaced {STARTER_FILE} and {STARTER_FILE.with_suffix('.pt').name}.")
