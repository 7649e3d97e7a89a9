"""Augmentation of images: the standard one for training, and a strong one where a teacher gives the labels."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from onnxpress.compressor.data.batching import has_uniform_batches
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.seeding import derive_seed, fork_seeded_rng
from onnxpress.runtime.data.dataset import Batch, Dataset

_MIN_CROP_SIDE = 0.6  # Relative to the image's.
_MAX_AUGMENTED_COUNT = 5000  # A smaller image set is augmented, against overfitting.


def can_augment(graph: ModelGraph, images: Dataset) -> bool:
    """Whether `images` are few enough to gain from strong augmentation, and can be batched for it."""
    return has_uniform_batches(images, graph) and images.sample_count < _MAX_AUGMENTED_COUNT


def augment_images(images: Tensor, flip: bool) -> Tensor:
    """Shift each of (batch, channels, height, width) images by up to an eighth of its side; if `flip`, mirror half."""
    batch_size, _, height, width = images.shape
    max_shift = max(min(height, width) // 8, 1)
    windows = nn.functional.pad(images, (max_shift,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    row_offsets, column_offsets = torch.randint(2 * max_shift + 1, (2, batch_size))
    shifted = windows[torch.arange(batch_size), :, row_offsets, column_offsets]
    if flip:
        is_mirrored = torch.rand(batch_size) < 0.5
        shifted[is_mirrored] = shifted[is_mirrored].flip(3)
    return shifted


def augment_strongly(images: Tensor) -> Tensor:
    """Random resized crops and flips. Half of the images also get a rectangle of another image, as in CutMix."""
    batch_size = len(images)
    extents = torch.empty(batch_size, 1).uniform_(_MIN_CROP_SIDE, 1) * torch.empty(batch_size, 2).uniform_(0.85, 1)
    offsets = (1 - extents) * torch.empty(batch_size, 2).uniform_(-1, 1)
    extents[:, 0] *= torch.randint(2, (batch_size,)) * 2 - 1
    affine = torch.cat([extents.diag_embed(), offsets[:, :, None]], 2).to(images)
    grid = nn.functional.affine_grid(affine, list(images.shape), align_corners=False)
    crops = nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    for index in range(0, batch_size - 1, 2):
        starts = [int(torch.randint(side // 2 + 1, ())) for side in images.shape[2:]]
        rows, columns = (slice(x, x + side // 2) for x, side in zip(starts, images.shape[2:], strict=True))
        crops[index, :, rows, columns] = crops[index + 1, :, rows, columns]
    return crops


def append_augmented_copies(dataset: Dataset, copy_count: int, seed: int) -> Dataset:
    """The images of `dataset`, then `copy_count` copies. Equal indices give an equal batch.

    The first copy is mirrored, which keeps the images' distribution. Later ones are strongly augmented.
    """
    generator, count = np.random.default_rng(seed), dataset.sample_count
    sources = np.concatenate([np.arange(count), *(generator.permutation(count) for _ in range(copy_count))])

    def read(indices: np.ndarray) -> Batch:
        images, *others = dataset.read(sources[indices]).inputs
        is_mirrored, is_augmented = torch.from_numpy(indices // count == 1), torch.from_numpy(indices // count > 1)
        images = images.flip(3).where(is_mirrored.view(-1, 1, 1, 1), images)
        if is_augmented.any():
            with fork_seeded_rng(derive_seed(seed, "copies", int(indices[0]))):
                images[is_augmented] = augment_strongly(images[is_augmented])
        return Batch((images, *others))

    return replace(dataset, sample_count=len(sources), read=read)
