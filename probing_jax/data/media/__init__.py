"""Images and clips as examples: finding their files, decoding them, and what is kept of each."""
