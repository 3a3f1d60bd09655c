"""`Images`: from encoded pictures to a batch of pixels, in the workers or on the GPU."""
