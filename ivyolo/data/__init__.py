"""Paired images and their labels.

Opening a data set goes through these modules in order:

- ``describing`` makes a ``description`` from a YAML file (``yaml_file``), a public data set's
  ``layouts``, or the names of folders (``image_folders``, ``label_places``, ``user_splits``).
- ``catalogue`` pairs the images (``pairing``) and reads their labels (``formats``).
- ``frames`` checks the labels against the images and numbers their ``classes``.
- ``collection`` hands out each split as a ``dataset``, which reads pixels when it is indexed.
"""

from ivyolo.data.dataset import PairedDataset, Sample
from ivyolo.data.opening import open_dataset

__all__ = ["PairedDataset", "Sample", "open_dataset"]
