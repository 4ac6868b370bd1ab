"""COCO metrics, and INT8 layer selection within an mAP budget. Neither needs torch."""
