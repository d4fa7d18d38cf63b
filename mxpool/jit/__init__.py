"""The CPU kernel toolkit: staging, vectors, memory, threads, kernel arguments and the cache."""
