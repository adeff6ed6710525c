"""A sweep of architectures that preheat was not developed on."""
