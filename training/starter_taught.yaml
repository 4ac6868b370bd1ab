# The starter model's second run: knowledge distillation, from the first run's best.pt.
# docs/models.md has the commands.
teacher: yolox-nano
classes: [person]
multi_scale: 1
minutes: 112
batch: 16
pretrained_rate: 0.4
warm_up: 0.02
late: 0
closing: 0.08
late_score_loss: bce
ema_decay: 0.996
ema_ramp: 200
evaluations: 10
frozen_statistics: 0
pretrained_box_weight: 1
optimizer: adamw
rate: 0.002
schedule: cosine
final_rate: 0.05
mosaic: 0.5
scale_min: 0.5
scale_max: 1.3
translate: 0.15
saturation: 0.5
brightness: 0.4
