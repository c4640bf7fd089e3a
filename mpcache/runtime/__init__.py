"""The process, its devices and its files. Nothing here knows of models or datasets."""
