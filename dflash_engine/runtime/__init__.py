"""The step that a host calls, with its K/V and CUDA graphs."""
