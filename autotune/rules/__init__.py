"""These rules say what is legal anywhere. The search and the trainers share them."""
