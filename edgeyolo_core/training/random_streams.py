"""IDs of a run's independent random streams.

A generator is seeded with `[recipe.seed, stream ID, position in the run]`, so no generator state is saved. The IDs are
part of the checkpoint format: a resumed run reproduces the original only if they stay the same.
"""

IMAGE_ORDER_STREAM = 0
MULTI_SCALE_STREAM = 1
AUGMENTATION_STREAM = 2
HYBRID_LOSS_STREAM = 3
RANDOM_SHAPES_STREAM = 4
REGULARIZATION_STREAM = 5
