"""What kernels are compiled with: decorators, vector types, structs and the cache."""
