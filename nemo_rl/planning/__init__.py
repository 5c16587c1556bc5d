"""What a job needs, worked out from its settings with no weights and no device."""
