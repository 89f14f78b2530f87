"""Finding and reading drafter checkpoints."""
