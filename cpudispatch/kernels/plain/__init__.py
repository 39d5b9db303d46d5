"""What makes a family of a Python function on the plain form: `cd.kernel`, and all the work around it."""
