# EdgeYOLO on VisDrone, for GPUs: the COCO recipe from COCO weights, with the changes of the official configuration.
model: edgeyolo-tiny-coco
size: 640x640
window: 1
multi_scale: 5

epochs: 300
warm_up: 0.0166667  # 5 epochs
late: 0.05          # The paper says only "the last few" augmented epochs; 15 is our choice.
closing: 0.1666667  # 50 epochs
frozen_statistics: 0

batch: 32
optimizer: sgd
rate: 0.005         # The peak learning rate: 0.00015625 times the batch size
schedule: cosine
final_rate: 0.04
momentum: 0.9
weight_decay: 0.0005
clip: 0
ema_decay: 0.9998
ema_ramp: 2000
freeze: none
pretrained_rate: 1
pretrained_box_weight: 1

mosaic: 0.8
mosaic_groups: 2
mixup: 0.445
scale_min: 0.1
scale_max: 1.9
rotate: 10
shear: 2
translate: 0.1
hue: 0.0138
saturation: 0.664
brightness: 0.464

evaluations: 60
max_detections: 500  # The limit of the official VisDrone evaluation.
