"""Finding examples that are copies of each other, so that no split puts one in training and the other in the test."""
