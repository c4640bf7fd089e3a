"""`fit`: from images to the best model that a time limit allows."""
