"""Paired images and their labels."""

from ivyolo.data.dataset import PairedDataset, Sample
from ivyolo.data.opening import open_dataset

__all__ = ["PairedDataset", "Sample", "open_dataset"]
