"""The public functions, one in each file. `mpcache` exports them."""
