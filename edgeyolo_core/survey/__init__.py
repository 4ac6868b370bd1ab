"""The map of stationary objects, its files, and the offline survey of a bag."""
