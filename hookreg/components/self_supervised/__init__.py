"""Learning from several views of each image, with no labels."""
