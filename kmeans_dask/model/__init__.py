"""What a fit gives: fitted steps, an assigner, and their stored forms."""
