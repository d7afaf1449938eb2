"""The count, model and alert steps, and the engines that move batches between them."""
