"""The values of flags that several layers need to know."""

CENTRINGS = ("tokens", "scalar")
DECIMAL_MARKS = {".": ".", ",": ",", "point": ".", "comma": ","}
IMAGENET_SUBSETS = ("imagenet-a", "imagenet-r")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
RESTRICTIONS = ("auto", *IMAGENET_SUBSETS, "source", "none")
STORAGE_TYPES = ("float16", "float32", "int8")
