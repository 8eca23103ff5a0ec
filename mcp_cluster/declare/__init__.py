"""What users subclass and return."""
