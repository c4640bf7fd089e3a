"""Frozen timm models that turn uint8 images into Features."""
