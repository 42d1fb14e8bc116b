"""Matrix products: how they are cut into blocks, their register tiles, and the kernel."""
