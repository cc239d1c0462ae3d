"""Where rows come from and results go. It knows nothing of clustering."""
