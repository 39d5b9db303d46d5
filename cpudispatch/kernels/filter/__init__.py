"""Linear filters of images and volumes, a line at a time."""
