"""`for_generation`, which compiles a transformers model into entries that the runtime generates with."""
