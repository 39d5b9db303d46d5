"""Measuring which plan is fastest, and remembering it in the user's store or in a shipped table."""
