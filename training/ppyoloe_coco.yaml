# PP-YOLOE's COCO recipe (arXiv 2203.16250), for GPUs. `--model` selects another of its four networks.
# Random scaling and translation replace the paper's random expansion and crop.
model: ppyoloe-s
window: 1
multi_scale: 4      # Input sizes from 512 to 768; the paper's minimum is 320

epochs: 300
early: 0.33333      # 100 epochs of ATSS
warm_up: 0.0166667  # 5 epochs
late: 0
closing: 0
frozen_statistics: 0

batch: 64
optimizer: sgd
rate: 0.01
schedule: cosine
final_rate: 0.07    # The paper's 360-epoch cosine learning rate schedule at epoch 300
momentum: 0.9
weight_decay: 0.0005
clip: 0
ema_decay: 0.9998
ema_ramp: 2000

mosaic: 0
scale_min: 0.25
scale_max: 2
translate: 0.2
hue: 0.05
saturation: 0.5
brightness: 0.5

evaluations: 60
