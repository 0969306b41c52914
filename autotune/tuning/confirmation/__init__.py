"""In the confirmation runs the finalists run again, so that noise does not pick the winner."""
