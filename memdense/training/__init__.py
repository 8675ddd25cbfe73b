"""What `memdense train` and `memdense predict` run. Parts of it need the `train` extra."""
