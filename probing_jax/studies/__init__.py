"""Carrying out a study: its experiments, over its models and datasets, into one folder."""
