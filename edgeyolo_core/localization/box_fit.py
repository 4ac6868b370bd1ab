"""Fits an upright 3D box on the ground to the four planes through the camera and the edges of a 2D box.

For a given yaw, tangency to a plane is linear in the box's position and size. With a Gaussian prior on the size, each
yaw hypothesis therefore has a closed-form posterior and likelihood. One more hypothesis, a cylinder of any size, covers
objects that contradict their prior. A class without one is either that cylinder or an elongated box of any size. The
result has the mean and covariance of that mixture.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_YAW_COUNT = 12
_YAWS = np.arange(_YAW_COUNT + 1) * np.pi / _YAW_COUNT
# The last hypothesis is the cylinder.
_IS_CYLINDER = np.arange(_YAW_COUNT + 1) == _YAW_COUNT
# The odds of the cylinder against a box, for a class with a prior.
_CYLINDER_ODDS = 0.02
# Without a prior, the odds are even at this apparent width. A narrower object is more often upright, like a post.
_EVEN_ODDS_WIDTH_M = 2.0
# Each hypothesis's relative standard deviations of length, width and height, and of a scale factor for all three. The
# first index is whether the class has a prior.
_SIZE_STD_FRACTIONS = np.array(
    [np.transpose([*[box] * _YAW_COUNT, (0, 0, 1, 1)]) for box in ((0.2, 0.1, 0.25, 0.4), (0.07, 0.05, 0.07, 0.1))]
)
# Mean sizes in apparent widths. Vehicles, boats and quadrupeds have about the box's proportions.
_CYLINDER_PROPORTIONS = np.array([1, 1, 2.0])
_BOX_PROPORTIONS = np.array([2.2, 0.9, 0.8])
# The limit of those mean heights. From above, a box cannot distinguish height from length, and few objects are tall.
_MAX_MEAN_HEIGHT_M = 2.0
# How far a real outline deviates from the model's footprint, as a fraction of the distance from its center.
_OUTLINE_STD_FRACTION = 0.1
# The center of an elongated object is not that of its cylinder. This is a fraction of the diameter.
_CYLINDER_CENTER_STD_FRACTION = 0.3
_ADJUGATE_SIGNS = np.array([[1, -1], [-1, 1]])[..., None]


class BoxFit(NamedTuple):
    """The fitted boxes, in meters.

    Attributes:
        offset_xy: (n, 2), the center of the footprint relative to the camera.
        size: (n, 3), the length, width and height of the most probable hypothesis.
        yaw: (n,), the direction of its length axis, in radians.
        covariance: (n, 2, 2), of `offset_xy`.
        noise_covariance: (n, 2, 2), the part of `covariance` that the edge noise causes.
    """

    offset_xy: np.ndarray
    size: np.ndarray
    yaw: np.ndarray
    covariance: np.ndarray
    noise_covariance: np.ndarray


def fit_boxes(
    normals: np.ndarray, edge_std_m: np.ndarray, altitude: float, prior_sizes: np.ndarray, apparent_widths: np.ndarray
) -> BoxFit:
    """Fit one 3D box to each set of four planes.

    Args:
        normals: (n, 4, 3) inward unit normals of the planes, which contain the camera, in a z-up frame.
        edge_std_m: (n, 4) standard deviations of the planes' distances from the object.
        altitude: The camera's height above the ground, in meters.
        prior_sizes: (n, 3) typical lengths, widths and heights, or NaN.
        apparent_widths: (n,) approximate widths in meters, which scale the weak priors.
    """
    # The axes are n: box; e: edge; i, j: equation or coordinate; s: size term; k: hypothesis. With k last, NumPy
    # loops over contiguous data, which is several times faster than a stack of small matrices.
    has_prior = np.isfinite(prior_sizes[:, 0])
    size_std_fractions = _SIZE_STD_FRACTIONS[has_prior.astype(int)]
    max_sizes = (np.inf, np.inf, _MAX_MEAN_HEIGHT_M)
    cylinder_sizes = np.minimum(apparent_widths[:, None] * _CYLINDER_PROPORTIONS, max_sizes)
    generic_sizes = np.minimum(apparent_widths[:, None] * _BOX_PROPORTIONS, max_sizes)
    box_sizes = np.where(has_prior[:, None], prior_sizes, generic_sizes)
    mean_sizes = np.where(_IS_CYLINDER, cylinder_sizes[..., None], box_sizes[..., None])
    yaws, extents = _compute_extents(normals, mean_sizes)
    footprint_extents = extents[:, :, 0] + extents[:, :, 1]
    edge_variances = edge_std_m[..., None] ** 2 + (_OUTLINE_STD_FRACTION * footprint_extents) ** 2

    # Each plane gives: normal_xy . offset_xy = altitude * normal_z + the object's extent towards that plane.
    # After the transform, two equations give the offset, and the other two residuals that measure size and yaw.
    transforms = _compute_equation_transforms(normals)
    terms = (transforms @ extents.reshape(len(normals), 4, -1)).reshape(extents.shape)
    targets = terms[:, :, 3] + altitude * transforms @ normals[..., 2:]
    terms *= size_std_fractions[:, None]
    products = (transforms[:, :, None] * transforms[:, None]).reshape(-1, 16, 4)
    joint = np.einsum("nisk,njsk->nijk", terms, terms) + (products @ edge_variances).reshape(len(normals), 4, 4, -1)

    # Conditioning a Gaussian on the residuals.
    determinants = joint[:, 2, 2] * joint[:, 3, 3] - joint[:, 2, 3] ** 2
    precisions = joint[:, :1:-1, :1:-1] * _ADJUGATE_SIGNS / determinants[:, None, None]
    gains = np.einsum("niek,nejk->nijk", joint[:, :2, 2:], precisions)
    multipliers = np.einsum("nijk,njk->nik", precisions, targets[:, 2:])
    offsets = targets[:, :2] - np.einsum("nijk,njk->nik", gains, targets[:, 2:])
    covariances = joint[:, :2, :2] - np.einsum("niek,nejk->nijk", gains, joint[:, 2:, :2])
    covariances[..., -1] += (_CYLINDER_CENTER_STD_FRACTION * apparent_widths[:, None, None]) ** 2 * np.eye(2)

    log_likelihoods = -(np.einsum("nik,nik->nk", multipliers, targets[:, 2:]) + np.log(determinants)) / 2
    cylinder_odds = np.where(has_prior, _CYLINDER_ODDS, (_EVEN_ODDS_WIDTH_M / apparent_widths) ** 2)
    log_weights = np.log(np.where(_IS_CYLINDER, cylinder_odds[:, None], 1 / _YAW_COUNT)) + log_likelihoods
    weights = np.exp(log_weights - log_weights.max(1, keepdims=True))
    weights /= weights.sum(1, keepdims=True)
    offset_xy = np.einsum("nk,nik->ni", weights, offsets)
    deviations = offsets - offset_xy[..., None]
    covariance = np.einsum("nk,nijk->nij", weights, covariances + deviations[:, :, None] * deviations[:, None])
    edge_jacobians = transforms[:, :2] - np.einsum("nk,nijk->nij", weights, gains) @ transforms[:, 2:]
    noise_covariance = edge_jacobians * edge_std_m[:, None] ** 2 @ edge_jacobians.swapaxes(1, 2)

    # The box's probability is spread over its yaws, so the cylinder must exceed their sum.
    rows, best = np.arange(len(normals)), np.where(weights[:, -1] > 0.5, _YAW_COUNT, weights[:, :-1].argmax(1))
    size_errors = np.einsum("nis,ni->ns", terms[rows, 2:, :, best], multipliers[rows, :, best])
    size_errors *= size_std_fractions[rows, :, best]
    sizes = mean_sizes[rows, :, best] * np.maximum(1 - size_errors[:, :3] - size_errors[:, 3:], 0)
    return BoxFit(offset_xy, sizes, yaws[rows, best], covariance, noise_covariance)


def _compute_extents(normals: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, k) yaws, and the (n, 4, 4, k) extents of the (n, 3, k) `sizes` towards each plane.

    The third axis has the contributions of length, width and height, and then their sum.
    """
    normals_xy = normals[..., 0] + 1j * normals[..., 1]
    # The hypotheses start along the 2D box's width, so the fit does not depend on the world frame's heading.
    first_yaws = np.angle(normals_xy[:, 0] - normals_xy[:, 2])[:, None]
    rotated_normals = (normals_xy * np.exp(-1j * first_yaws))[..., None] * np.exp(-1j * _YAWS)
    extents = np.empty((len(normals), 4, 4, len(_YAWS)))
    extents[:, :, 0] = abs(rotated_normals.real) / 2
    extents[:, :, 1] = abs(rotated_normals.imag) / 2
    extents[:, :, :2, -1] = abs(normals_xy)[..., None] / 4
    extents[:, :, 2] = np.maximum(-normals[..., 2:], 0)
    extents[:, :, :3] *= sizes[:, None]
    extents[:, :, 3] = extents[:, :, 0] + extents[:, :, 1] + extents[:, :, 2]
    return np.where(_IS_CYLINDER, 0, (first_yaws + _YAWS) % np.pi), extents


def _compute_equation_transforms(normals: np.ndarray) -> np.ndarray:
    """Return (n, 4, 4) rows: the pseudoinverse of the normals' x and y, and then a basis of its null space."""
    left_vectors, singular_values, right_vectors = np.linalg.svd(normals[..., :2])
    left_vectors[..., :2] = left_vectors[..., :2] / singular_values[:, None] @ right_vectors
    return np.ascontiguousarray(left_vectors.swapaxes(1, 2))
