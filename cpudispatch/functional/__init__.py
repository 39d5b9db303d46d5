"""The one-call functions: describe, select, prepare and run, with the first three remembered."""
