"""Stored features, with their images and backbone. docs/cache-format.md is the specification. No torch."""
