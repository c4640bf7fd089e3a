"""scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI) as class folders, for the demo."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

INK_LEVELS = 16
TEST_EVERY = 5


def write_digits(root: Path) -> None:
    digits = load_digits()
    for index, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("test" if index % TEST_EVERY == 0 else "train") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (255 - ink * 255 / INK_LEVELS).round().astype(np.uint8)
        path = folder / f"{index:04}.png"
        if not path.exists():
            # A margin, so that the backbone's centre crop does not cut into the digit.
            Image.fromarray(np.pad(pixels, 1, constant_values=255)).save(path)
