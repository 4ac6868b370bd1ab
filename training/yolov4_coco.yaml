# YOLOv4's COCO recipe (arXiv 2004.10934), for GPUs. For yolov4-tiny, add:
#   epochs=1080 rate=0.00261 momentum=0.9 mosaic=0 anchor_iou=1 random_shapes=1
# The learning rate follows the paper's cosine annealing option, not step decay.
model: yolov4
window: 1
random_shapes: 1.4

epochs: 270         # 500,500 steps
warm_up: 0.002      # 1,000 steps
late: 0
closing: 0
frozen_statistics: 0

batch: 64
accumulate: 8
optimizer: sgd
rate: 0.0013
schedule: cosine
final_rate: 0.01
momentum: 0.949
weight_decay: 0.0005
clip: 0
ema_decay: 0        # Darknet has no EMA of the weights

mosaic: 1
scale_min: 0.625    # Darknet's jitter of 0.3 moves each side by up to 30%
scale_max: 2.5
translate: 0.15
hue: 0.1
saturation: 0.5
brightness: 0.5

evaluations: 54
