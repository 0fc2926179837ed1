"""The one trainer: it takes a plan of fits and runs it over layers, devices and hosts."""
