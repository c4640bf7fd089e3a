"""From folders, tables and image files to a table of images and their pixels. No torch."""
