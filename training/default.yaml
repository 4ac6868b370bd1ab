# The defaults of `edgeyolo train`. They suit a few hundred images, on a CPU or a GPU.
# To change them, copy this file and pass it as --recipe, or add KEY=VALUE to the command.

# Model and data
model: starter           # A model name, checkpoint or YOLOX model file to fine-tune, or an untrained network.
imagenet: false          # Initialize the backbone of an untrained edgeyolo-nano with downloaded ImageNet weights.
freeze: auto             # The layers to freeze; auto is the stem of a pretrained network.
teacher: ""              # The teacher for knowledge distillation: a checkpoint, model file or model name.
teacher_features: 8      # The weight of the feature distillation loss.
classes: []              # The classes to train on; empty selects all of them.
class_map: []            # OLD=NEW pairs that rename and merge classes first.
size: auto               # The input image size for training and inference; auto is the model's default.
tile: -1                 # Train for tiles of this many image pixels; 0 disables, and -1 is the model's.
window: 0.6              # The crop size of an augmented sample, as a fraction of each side of size.
multi_scale: 0           # Vary the input size of each batch by up to this many steps of 32 pixels.
random_shapes: 1         # Every 10 steps, multiply or divide the input size by up to this factor.

# Length and stages
epochs: 60               # The number of passes over the training images.
minutes: 0               # A time budget for the entire schedule, which replaces epochs; 0 disables.
warm_up: 0.04            # The fraction of the run for learning rate warm-up.
late: 0                  # The fraction of the run in stage 2, which uses late_score_loss.
closing: 0.2             # The fraction of the run in stage 3, on uncropped images without mosaic.
frozen_statistics: 0.1   # The last fraction of the run, in which batch norms use fixed statistics, as in inference.

# Network architecture, for training from scratch
neck: auto               # slim replaces the neck of a new network with the slim-neck.
shuffle: transpose       # The channel shuffle of the slim-neck; a DLA supports only linear.
attention: none          # An attention module after the backbone: se, cbam or coordinate.
sam: false               # Point-wise spatial attention on each input feature map of the head.
weighted_residuals: false  # Each residual connection learns a weight for both of its inputs.
rep_chains: false        # Train the plain 3x3 convolutions of each ELAN with a parallel 1x1 branch.

# Label assignment and loss
assigner: auto           # The label assigner; auto is the network's default.
early_assigner: auto     # The initial label assigner; auto is atss before task_aligned, otherwise assigner.
early: 0.33              # The fraction of the run that uses early_assigner.
anchor_iou: 0.213        # The IoU threshold above which anchor_shape assigns extra anchors; 1 disables.
fit_anchors: false       # Fit the anchors to the dataset's box sizes with k-means.
loss: auto               # The weighting and normalization of the loss terms; auto is the network's default.
score_loss: auto         # The objectness and classification loss in stage 1; auto depends on loss.
late_score_loss: auto    # The objectness and classification loss in stages 2 and 3.
box_loss: auto           # The bounding box loss in stages 1 and 2; auto depends on loss.
closing_box_loss: auto   # The bounding box loss in stage 3.
box_weight: 1            # The weight of the bounding box loss.
pretrained_box_weight: 4  # A multiplier of box_weight for a pretrained network with the per_cell loss.
objectness_weight: 1     # The weight of the objectness loss.
class_weight: 1          # The weight of the classification loss.

# Regularization
label_smoothing: 0       # The fraction by which an object's class targets move toward 0.5.
drop_block: 0            # The fraction of the backbone's feature maps that DropBlock zeroes.
cmbn: false              # Pool batch normalization statistics across the micro-batches of accumulate (CmBN).
adversarial: 0           # The probability of self-adversarial training on a batch.
adversarial_levels: 4    # The magnitude of the adversarial perturbation, in 8-bit intensity levels.

# Optimizer and learning rate
batch: 8                 # The batch size: images per optimizer step, summed over all processes.
accumulate: 1            # Gradient accumulation: micro-batches per step and process, to save memory.
optimizer: auto          # muon, adamw or sgd; auto is muon for a pretrained network, otherwise adamw.
rate: 0.003              # The peak learning rate.
schedule: linear         # The learning rate decay: linear to the end, or cosine to stage 3.
final_rate: 0.01         # The learning rate after its decay, as a fraction of the peak.
pretrained_rate: 0.4     # The learning rate multiplier for a pretrained backbone.
momentum: 0.9            # The momentum of Muon and SGD, and beta1 of AdamW.
weight_decay: 0.05       # The weight decay of convolution kernels. Use about 0.0005 with SGD.
clip: 35                 # The maximum gradient norm; 0 disables clipping.
ema_decay: 0.99          # The decay of the weights' exponential moving average (EMA), which is exported.
ema_ramp: 50             # The time constant of the EMA decay's warm-up, in steps.

# Data augmentation
mosaic: 0.75             # The probability that a sample consists of four-image mosaics.
mosaic_groups: 1         # The number of mosaics blended into such a sample.
mixup: 0                 # The probability of blending one uncropped image into the mosaics.
cutmix: 0                # The probability of pasting a patch of another image on a sample.
scale_min: 0.6           # The minimum random scale factor.
scale_max: 1.4           # The maximum random scale factor.
rotate: 0                # The maximum rotation, in degrees.
shear: 0                 # The maximum shear, in degrees.
translate: 0.2           # The maximum translation, as a fraction of the input size.
hue: 0.0138              # The maximum hue shift, as a fraction of the hue circle.
saturation: 0.6          # The maximum relative change in saturation.
brightness: 0.6          # The maximum relative change in brightness.
flip: 0.5                # The probability of a horizontal flip. Set 0 if classes distinguish left from right.
polygons: true           # Derive a warped object's bounding box from its polygon, if any.

# Evaluation and hardware
evaluations: 5           # The number of evaluations on the val split, at most one per epoch.
max_detections: 100      # The maximum number of detections per image that count toward mAP.
seed: 0                  # The random seed for initial weights, image order and augmentation.
device: auto             # The training device; auto is cuda if available, otherwise cpu.
mixed_precision: true    # Use bfloat16 on a GPU or CPU that has it, and FP16 on other GPUs.
threads: 0               # CPU threads per training process; 0 is automatic.
workers: -1              # Data loader worker processes; -1 is none on a CPU and up to 12 on CUDA.
cache_mb: 2000           # The size of the decoded image cache per training process, in MB.
