"""Models in Hugging Face form: what they are, and their weights in and out."""
