"""Evaluation during a run, and the selection of `best.pt`."""

from __future__ import annotations

from dataclasses import replace

from edgeyolo_core.evaluation.coco_metrics import EVALUATION_SETTINGS, compute_coco_metrics
from edgeyolo_core.models.checkpoints.native import load_checkpoint, save_checkpoint
from edgeyolo_core.models.network import Network
from edgeyolo_core.training.distributed import DistributedContext
from edgeyolo_core.training.run_config import RunConfig
from edgeyolo_core.training.run_directory import BEST_CHECKPOINT
from edgeyolo_core.training.run_logger import EpochMetrics, RunLogger
from edgeyolo_core.training.validation import detect_objects


class RunEvaluator:
    """Evaluates on the val split of `config`, which the processes of `context` share, and keeps the best weights."""

    def __init__(self, config: RunConfig, context: DistributedContext) -> None:
        self._config = config
        self._context = context
        self._best_path = config.directory / BEST_CHECKPOINT
        self._best_ap = 0.0
        # Read from best.pt, not from the history: a run can be killed between saving best.pt and saving last.pt.
        if context.is_main_process and self._best_path.exists():
            self._best_ap = load_checkpoint(self._best_path).ap or 0.0

    def evaluate_network(self, network: Network, logger: RunLogger | None) -> EpochMetrics:
        """Evaluate `network`, and save it as `best.pt` unless AP dropped.

        Every rank must call this. Only rank 0, which has the `logger`, returns the metrics.
        """
        config = self._config
        context = self._context
        split = config.dataset.splits["val"]
        # Each rank has its own batch normalization statistics, and only those of rank 0 are saved.
        context.broadcast_tensors(network.buffers())
        settings = replace(EVALUATION_SETTINGS, max_detections=config.recipe.max_detections)
        image_indices = range(context.rank, len(split), context.world_size)
        detections_by_index = detect_objects(network, config.info, split, image_indices, settings)
        for shard in context.all_gather_object(detections_by_index):
            detections_by_index.update(shard)
        if not logger:
            return {}
        detections = [detections_by_index[index] for index in range(len(split))]
        metrics = compute_coco_metrics(config.dataset, split, detections, config.info.classes).overall
        ap = metrics["AP"] or 0.0
        if ap >= self._best_ap:
            save_checkpoint(self._best_path, config.create_checkpoint(network, ap=ap))
            self._best_ap = ap
            logger.write_predictions(split, detections, config.info.nms_kind)
        return {"AP": ap, "AP50": metrics["AP50"]}
