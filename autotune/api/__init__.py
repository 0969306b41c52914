"""One module a use case. Nothing here prints."""
