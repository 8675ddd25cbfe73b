"""The order in which ops run, forward and backward. Each is written once for every back end."""
