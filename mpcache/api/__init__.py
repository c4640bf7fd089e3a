"""The public functions. `mpcache` exports them."""
