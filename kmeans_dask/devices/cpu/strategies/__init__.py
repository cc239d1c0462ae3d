"""Ways to label a chunk. All give the definition's labels; they differ in what they remember."""
