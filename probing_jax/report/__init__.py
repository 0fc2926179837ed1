"""The answer in words, and the page that shows it."""
