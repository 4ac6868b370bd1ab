# The starter model's third run, on the dataset with hard negatives. docs/models.md has the commands.
# The network has memorized the labels by now, so their loss weights are low, and the teacher scores blended images.
teacher: yolox-nano
teacher_features: 16
classes: [person]
minutes: 63
batch: 16
optimizer: muon
rate: 0.001
pretrained_rate: 0.35
pretrained_box_weight: 1
box_weight: 0.3
objectness_weight: 0.2
class_weight: 0.2
warm_up: 0.02
closing: 0.08
frozen_statistics: 0.03
mixup: 0.5
scale_min: 0.5
scale_max: 1.3
ema_decay: 0.996
ema_ramp: 200
evaluations: 8
