"""Reading and writing native and official checkpoints, without running code from them."""
