"""scatter_list: the vendor's tiling over vector cores, and the copy on the host."""
