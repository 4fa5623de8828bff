"""The teacher of distillation: a role of the run, or a server."""
