"""What runs leave behind: folders, manifests, checkpoints and locks."""
