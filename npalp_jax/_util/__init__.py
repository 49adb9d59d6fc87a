"""Private helpers, which know nothing of the subject."""
