"""What has been measured: the user's tuning file, the shipped tables, and the machine's arithmetic limit."""
