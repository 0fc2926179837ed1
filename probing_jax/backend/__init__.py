"""What differs by machine: devices, compilation and linear algebra."""
