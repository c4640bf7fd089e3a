"""One module for each job. `mpcache` exports their functions."""
