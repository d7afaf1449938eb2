"""Offline training of the ensemble network of `auto`. It is not part of the installed package.

`simulation` generates synthetic pages, `traffic` samples segments of real and synthetic traffic, `examples` runs them
through the models to get features and targets, and `fitting` optimizes the weights.
"""
