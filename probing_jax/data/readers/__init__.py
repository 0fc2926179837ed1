"""Users' tables, in whatever format they were saved."""
