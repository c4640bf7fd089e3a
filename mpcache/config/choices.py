"""The values that flags can take, apart from the code behind them, so that `--help` needs no torch."""

CENTRINGS = ("tokens", "scalar")
CRITERIA = ("loss", "accuracy")
CROPS = ("mild", "paper", "none")
DECIMAL_MARKS = {".": ".", ",": ",", "point": ".", "comma": ","}
IMAGENET_SUBSETS = ("imagenet-a", "imagenet-r")
KV_INITS = ("he", "normal")
KV_PLACES = ("before", "after")
KV_STRATEGIES = ("A", "B", "C", "D")
LABEL_CASES = ("error", "merge", "keep")
OPTIMISERS = ("adamw", "sgd", "lars")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
READ_OUTS = ("own", "mae")
RESIZE_MODES = ("shortest", "longest", "squash")
RESTRICTIONS = ("auto", *IMAGENET_SUBSETS, "source", "none")
SCHEDULES = ("step", "epoch")
STORAGE_TYPES = ("float16", "float32", "int8")
