"""What is legal, written once for the search and the trainers."""
