"""Lloyd, seeding and mini-batch. They yield states, and never print or save."""
