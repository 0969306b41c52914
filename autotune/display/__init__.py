"""This package puts results into words and pictures, for the terminal and the HTML report."""
