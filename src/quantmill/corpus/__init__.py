"""To build a corpus, documents are drawn once and then cut into windows of each model's tokens."""
