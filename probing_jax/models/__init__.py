"""Finding a model, and running it here or in a child process. Nothing here imports PyTorch."""
