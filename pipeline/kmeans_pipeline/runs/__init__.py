"""What a job stores about its runs: folders, manifests, logs, checkpoints and locks."""
