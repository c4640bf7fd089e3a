"""timm models that turn uint8 images into Features."""

from mpcache.backbones import as_mlp  # noqa: F401  (registers itself with timm)
