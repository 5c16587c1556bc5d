"""From files and lists of records to prompts and episodes."""
