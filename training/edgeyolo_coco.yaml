# The EdgeYOLO paper's COCO recipe (arXiv 2302.07483), for GPUs. `--model` selects another of its five networks.
model: edgeyolo-tiny
size: 640x640
window: 1
multi_scale: 5

epochs: 300
warm_up: 0.0166667  # 5 epochs
late: 0.05          # The paper says only "the last few" augmented epochs; 15 is our choice.
closing: 0.05       # 15 epochs
frozen_statistics: 0

batch: 32
optimizer: sgd
rate: 0.005         # The peak learning rate: 0.00015625 times the batch size
schedule: cosine
final_rate: 0.05
momentum: 0.9
weight_decay: 0.0005
clip: 0
ema_decay: 0.9998
ema_ramp: 2000
freeze: none
pretrained_rate: 1
pretrained_box_weight: 1

mosaic: 1
mosaic_groups: 2
mixup: 1
scale_min: 0.1
scale_max: 2
rotate: 10
shear: 2
translate: 0.1
hue: 0.0138
saturation: 0.664
brightness: 0.464

evaluations: 60
