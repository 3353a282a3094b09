"""Training. :func:`ivyolo.training.loop.train` is the place to start reading."""
