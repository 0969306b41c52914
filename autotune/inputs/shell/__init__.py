"""Work out the commands that a Bash script would run, and run none of them."""
