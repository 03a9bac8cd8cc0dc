"""What kernels are compiled with: decorators, intrinsics, structs and the cache."""
