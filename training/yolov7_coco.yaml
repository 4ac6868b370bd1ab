# YOLOv7's COCO recipe (arXiv 2207.02696), for GPUs. It also applies to `--model yolov7-x`.
# For yolov7-e6e, add final_rate=0.2. For yolov7-tiny, add:
#   final_rate=0.01 mixup=0.05 scale_min=0.5 scale_max=1.5 translate=0.1 class_weight=1.667 objectness_weight=1.429
# The nine-image mosaic and copy-paste augmentations are not implemented.
model: yolov7
window: 1

epochs: 300
warm_up: 0.01       # 3 epochs
late: 0
closing: 0
frozen_statistics: 0

batch: 64
optimizer: sgd
rate: 0.01
schedule: cosine
final_rate: 0.1
momentum: 0.937
weight_decay: 0.0005
clip: 0
ema_decay: 0.9999
ema_ramp: 2000

mosaic: 1
mixup: 0.15
scale_min: 0.1
scale_max: 1.9
translate: 0.2
hue: 0.015
saturation: 0.7
brightness: 0.4

evaluations: 60
