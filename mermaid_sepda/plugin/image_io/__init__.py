"""Image files in and out. Arrays keep mermaid's axis order, (z, y, x)."""

from .cohort import Cohort
from .finding import find_images
from .placement import Placement
from .reading import read_covariance, read_image, read_images, read_labels, read_map, read_mask, read_vectors
from .scan import Geometry, Scan
from .writing import write_covariance, write_image, write_map, write_vectors

__all__ = [
    "Cohort",
    "Geometry",
    "Placement",
    "Scan",
    "find_images",
    "read_covariance",
    "read_image",
    "read_images",
    "read_labels",
    "read_map",
    "read_mask",
    "read_vectors",
    "write_covariance",
    "write_image",
    "write_map",
    "write_vectors",
]
