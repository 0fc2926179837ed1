"""The settings of a study, which are both flags and keywords: their table, their types, and flagfiles."""
