"""What kernels run on: memory, threads, compilers and caches. Private, and knows no framework."""
