# Small objects in large images, such as aerial ones: fine-tuning for tiles that are magnified about 1.5 times.
model: yolox-nano
size: 640x640
tile: 416
max_detections: 500

# Small objects need little context, so small crops give more steps and more objects in the same time.
window: 0.4
mosaic: 1
closing: 0

# Mostly reductions, which put more objects in a crop. At 0.65 a crop has its native resolution.
scale_min: 0.35
scale_max: 1.15
hue: 0.03
saturation: 0.7
brightness: 0.4

# Finding a small object is harder than outlining it, and the viewpoint is far from the pretraining data's.
pretrained_box_weight: 1.5
pretrained_rate: 0.6
