"""Results in words and pictures: text, terminal summaries and the HTML report."""
